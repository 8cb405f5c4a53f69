// The x >= 0 with erf(x) = y and erfc(x) = tail. Whichever of the two is smaller is exact.
// Winitzki's approximation starts Halley's iteration.
real erf_root_real(real y, real tail) {
  if (!(tail > 0.0)) return tail == 0.0 ? INFINITY : NAN;
  const real w = log(tail * (1.0 + y)), centre = 4.3307 + 0.5 * w;
  real x = y < 0.1 ? 0.886 * y : sqrt(sqrt(centre * centre - w / 0.147) - centre);
  for (int k = 0; k < 4; k++) {
    const real root = exp(0.5 * x * x), upper = erfc(x);
    const real miss = y < 0.5 ? erf(x) - y : upper * log(tail / upper);
    const real step = upper > 0.0 ? miss * root * root / M_2_SQRTPI : 0.0;
    x -= y < 0.5 ? step / (1.0 + x * step) : step;
  }
  return x;
}

real erfinv_real(real y) {
  return copysign(erf_root_real(fabs(y), 1.0 - fabs(y)), y);
}

real ndtri_real(real p) {
  const real y = 2.0 * p - 1.0;
  if (p <= 0.0 || p >= 1.0) return copysign((real)INFINITY, y);
  return copysign(M_SQRT2 * erf_root_real(fabs(y), 2.0 * (p < 0.5 ? p : 1.0 - p)), y);
}

// Rybicki's sum of Gaussians, between the Taylor series and the asymptotic one.
real dawsn_real(real x) {
  real sum = 1.0;
  if (fabs(x) < 1.0) {
    for (int k = 20; k > 0; k--) sum = 1.0 - sum * 2.0 * x * x / (2 * k + 1);
    return x * sum;
  }
  if (!(fabs(x) < 8.0)) {
    for (int k = 20; k > 0; k--) sum = 1.0 + sum * (k - 0.5) / (x * x);
    return 0.5 * sum / x;
  }
  const real centre = 2.0 * rint(2.0 * x);
  sum = 0.0;
  for (int k = -27; k <= 27; k += 2) {
    const real distance = x - 0.25 * (centre + k);
    sum += exp(-distance * distance) / (centre + k);
  }
  return 0.5 * M_2_SQRTPI * sum;
}

real expint_real(real x) {
  if (!(x > 0.0)) return x == 0.0 ? -INFINITY : NAN;
  real sum = 1.0;
  if (x > 40.0) {
    for (int k = 38; k > 0; k--) sum = 1.0 + sum * k / x;
    return exp(x) / x * sum;
  }
  for (int k = 24 + (int)(2.5 * x); k > 1; k--) sum = 1.0 + sum * x * (k - 1) / (k * k);
  return 0.57721566490153286 + log(x) + x * sum;
}

// C(x) and S(x), as the parts of a complex number: by its series, or by erfc's continued fraction.
real2 fresnel_real(real signed_x) {
  const real x = fabs(signed_x), square = x * x;
  real2 sum = 0.0;
  if (x < 1.25) {
    for (int k = 28; k >= 0; k--)
      sum = (real2)(1.0 / (2 * k + 1), 0.0) + (real2)(-sum.y, sum.x) * (M_PI_2 * square / (k + 1));
    return signed_x * sum;
  }
  if (x > 1.0 / EPSILON) return copysign(0.5, signed_x);
  for (int k = 6 + (int)fmin(150.0 / square, 100.0); k >= 0; k--) {
    const real2 below = sum + (real2)(4 * k + 1, -M_PI * square);
    const real above = k ? -2 * k * (2 * k - 1) : x;
    sum = (real2)(below.x, -below.y) * (above / (below.x * below.x + below.y * below.y));
  }
  const real turns = fmod(0.5 * square, 2.0) + 0.5 * fma(x, x, -square);
  const real c = cospi(turns), s = sinpi(turns);
  return sign(signed_x) * (0.5 - (real2)(c * sum.x - s * sum.y, s * sum.x + c * sum.y)) + 0.0 * x;
}

real fresnel_cos_real(real x) {
  return fresnel_real(x).x;
}

real fresnel_sin_real(real x) {
  return fresnel_real(x).y;
}
