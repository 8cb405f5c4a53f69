// Each function takes its order, 0 or 1, as `n`.
// Hankel's expansion for large x: the sums of its even terms and of its odd ones. With `turn` at
// -1, the terms of each sum alternate.
real2 hankel_real(real n, real x, real turn) {
  real2 sums = (real2)(1.0, 0.0);
  real term = 1.0;
  for (int k = 1; k < 28; k += 2) {
    term *= (4.0 * n - (2 * k - 1) * (2 * k - 1)) / (8 * k * x);
    sums.y += term;
    term *= turn * (4.0 * n - (2 * k + 1) * (2 * k + 1)) / (8 * (k + 1) * x);
    sums.x += term;
  }
  return sums;
}

// I(x) exp(-|x|).
real bessel_ie_real(real n, real signed_x) {
  const real x = fabs(signed_x);
  real sum = 1.0;
  if (x < (sizeof(real) == 4 ? 11.0 : 22.0)) {
    for (int k = 12 + (int)(1.5 * x); k > 0; k--) sum = 1.0 + sum * 0.25 * x * x / (k * (k + n));
    sum *= exp(-x) * (n == 0.0 ? 1.0 : 0.5 * x);
  } else {
    const real2 sums = hankel_real(n, x, 1.0);
    sum = (sums.x - sums.y) / (sqrt(2.0 * M_PI) * sqrt(x));
  }
  return n == 0.0 ? sum : copysign(sum, signed_x);
}

// K(x) exp(x). The trapezoid rule converges geometrically on its integral over exp(-x cosh(t)).
real bessel_ke_real(real n, real x) {
  if (!(x > 0.0)) return x == 0.0 ? INFINITY : NAN;
  if (x < EPSILON) return n == 0.0 ? 0.11593151565841245 - log(x) : 1.0 / x;
  if (isinf(x)) return 0.0;
  const real step = fmin(0.1875, 0.5 * rsqrt(x));
  real sum = 0.0;
  for (int k = 1 + (int)(2.0 * asinh(sqrt(21.0 / x)) / step); k > 0; k--) {
    const real s = sinh(0.5 * k * step), rise = 2.0 * s * s;
    sum += exp(-x * rise) * (1.0 + n * rise);
  }
  return step * (sum + 0.5);
}

// J(x) and Y(x) for x >= 0. Miller's recurrence gives every J, and Neumann's series gives Y.
real2 cylinder_real(real n, real x) {
  if (!(x < (sizeof(real) == 4 ? 11.0 : 22.0))) {
    const real2 sums = hankel_real(n, x, -1.0);
    const real plus = cos(x) + sin(x), minus = sin(x) - cos(x);
    const real c = n == 0.0 ? plus : minus, s = n == 0.0 ? minus : -plus;
    return (real2)(sums.x * c - sums.y * s, sums.x * s + sums.y * c) * rsqrt(M_PI * x);
  }
  const real level = log(x) - 0.11593151565841245;
  if (x < EPSILON) return n == 0.0 ? (real2)(1.0, M_2_PI * level) : (real2)(0.5 * x, -M_2_PI / x);
  real even = 1.0, odd = 0.0, norm = 0.0, first = 0.0, second = 0.0;
  for (int k = 10 + (int)x; k > 0; k--) {
    const real lower = 4 * k / x * even - odd, weight = (k % 2 ? -1.0 : 1.0) / k;
    const real lowest = (4 * k - 2) / x * lower - even, shrink = fabs(lowest) > 4.0 ? lowest : 1.0;
    norm = (norm + 2.0 * even) / shrink;
    first = (first + weight * even) / shrink;
    second = (second + weight * (lower - odd)) / shrink;
    odd = lower / shrink;
    even = lowest / shrink;
  }
  const real y = n == 0.0 ? level * even - 2.0 * first : level * odd - even / x + second;
  return (real2)(n == 0.0 ? even : odd, M_2_PI * y) / (norm + even);
}

real bessel_j_real(real n, real x) {
  return cylinder_real(n, fabs(x)).x * (n != 0.0 && x < 0.0 ? -1.0 : 1.0);
}

real bessel_y_real(real n, real x) {
  return x < 0.0 ? NAN : cylinder_real(n, x).y;
}
