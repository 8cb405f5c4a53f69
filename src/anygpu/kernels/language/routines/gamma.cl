// lgamma(x + 1) less Stirling's formula, (x + 1/2) log(x) - x + log(2 pi) / 2.
real stirling_rest_real(real x) {
  real rest = 0.0;
  for (; x < 12.0; x += 1.0) rest += (x + 0.5) * log1p(1.0 / x) - 1.0;
  const real s = 1.0 / (x * x), late = 1.0 / 1680 - s * (1.0 / 1188 - s * (691.0 / 360360));
  return rest + (1.0 / 12 - s * (1.0 / 360 - s * (1.0 / 1260 - s * late))) / x;
}

// k log(k / mean) + mean - k, without the cancellation where the two are close.
real deviance_real(real k, real mean) {
  const real v = (k - mean) / (k + mean);
  if (!(fabs(v) < 0.3)) return k * log(k / mean) + mean - k;
  real sum = 0.0;
  for (int n = 31; n >= 3; n -= 2) sum = (sum + 1.0 / n) * v * v;
  return (k - mean) * v + 2.0 * k * v * sum;
}

// The logarithm of mean^k exp(-mean) / k!.
real log_poisson_real(real k, real mean) {
  if (k < 12.0) return k * log(mean) - mean - lgamma(k + 1.0);
  return -deviance_real(k, mean) - 0.5 * log(2.0 * M_PI * k) - stirling_rest_real(k);
}

real digamma_real(real x) {
  real sum = 0.0;
  if (x <= 0.0) {
    if (x == floor(x)) return x == 0.0 ? -INFINITY : NAN;
    sum = -M_PI * cospi(x) / sinpi(x);
    x = 1.0 - x;
  }
  for (; x < 12.0; x += 1.0) sum -= 1.0 / x;
  const real s = 1.0 / (x * x), late = 1.0 / 240 - s * (1.0 / 132 - s * (691.0 / 32760));
  return sum + log(x) - 0.5 / x - s * (1.0 / 12 - s * (1.0 / 120 - s * (1.0 / 252 - s * late)));
}

// Hurwitz's function, by Euler-Maclaurin summation. The terms of a very negative q are two tails.
real zeta_tail_real(real x, real q) {
  const real bernoulli[8] = {
      1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6, -3617.0 / 510};
  real sum = 0.0;
  for (int k = 0; k < 14; k++) sum += pow(q + k, -x);
  q += 14.0;
  const real power = pow(q, -x);
  real term = power * x / (2.0 * q), rest = 0.5 * power;
  for (int k = 1; k <= 8 && term != 0.0; k++) {
    rest += bernoulli[k - 1] * term;
    term *= (x + 2 * k - 1) * (x + 2 * k) / ((2 * k + 1) * (2 * k + 2) * q * q);
  }
  return sum + rest + pow(q, 1.0 - x) / (x - 1.0);
}

real zeta_real(real x, real q) {
  if (x == 1.0) return INFINITY;
  if (!(x > 1.0)) return NAN;
  if (!(q <= 0.0)) return zeta_tail_real(x, q);
  const bool is_even = fmod(x, 2.0) == 0.0;
  if (q == floor(q)) return is_even ? INFINITY : NAN;
  if (x != floor(x)) return NAN;
  const real part = q - floor(q);
  const real negatives = zeta_tail_real(x, ceil(q) - q) - zeta_tail_real(x, 1.0 - q);
  return zeta_tail_real(x, part) + (is_even ? negatives : -negatives);
}

// P(a, x) from its series, or else Q(a, x) from Legendre's continued fraction, both divided by
// x^a exp(-x) / a!. The second component is the derivative by a of the undivided function,
// divided likewise.
real2 gamma_ratio_real(real a, real x, bool is_upper) {
  const real slope = log(x) - digamma_real(a + 1.0);
  if (!is_upper) {
    real term = 1.0, sum = 1.0, harmonic = 0.0, change = 0.0;
    for (int k = 1; k < 20000 && term > 0.125 * EPSILON * sum; k++) {
      term *= x / (a + k);
      harmonic += 1.0 / (a + k);
      sum += term;
      change -= term * harmonic;
    }
    return (real2)(sum, change + sum * slope);
  }
  const int depth = 12 + (int)fmin(110.0 / x + 12.0 * cbrt(a), 20000.0);
  real rest = 0.0, change = 0.0;
  for (int k = depth; k > 0; k--) {
    const real below = (x - a) + (2 * k + 1) + rest;
    rest = k * (a - k) / below;
    change = (k - rest * (change - 1.0)) / below;
  }
  const real inverse = 1.0 / ((x - a) + 1.0 + rest);
  return (real2)(a * inverse, inverse * (1.0 + a * (slope - inverse * (change - 1.0))));
}

// P(a, x), Q(a, x), and the derivative of P by a, plain and divided by the density.
real gamma_part_real(real a, real x, int which) {
  if (!(x >= 0.0 && a > 0.0)) return NAN;
  if (x == 0.0 || isinf(a)) return which == 1;
  if (isinf(x)) return which == 0;
  const bool is_upper = x > 1.0 && x > a;
  const real2 ratio = gamma_ratio_real(a, x, is_upper);
  const real scale = which == 3 ? x / a : exp(log_poisson_real(a, x));
  if (which >= 2) return (is_upper ? -scale : scale) * ratio.y;
  return is_upper == (which == 1) ? scale * ratio.x : 1.0 - scale * ratio.x;
}

real igamma_real(real a, real x) {
  return x == 0.0 ? 0.0 : gamma_part_real(a, x, 0);
}

real igammac_real(real a, real x) {
  return gamma_part_real(a, x, 1);
}

real igamma_grad_real(real a, real x) {
  return x == 0.0 ? 0.0 : gamma_part_real(a, x, 2);
}

real gamma_sample_grad_real(real a, real x) {
  return x == 0.0 ? 0.0 : -gamma_part_real(a, x, 3);
}

// The continued fraction of DLMF 8.17.22, on the side where it converges quickly.
real betainc_real(real a, real b, real x) {
  if (!(a > 0.0 && b > 0.0 && x >= 0.0 && x <= 1.0)) return NAN;
  if (x == 0.0 || x == 1.0) return x;
  const real n = a + b;
  const real spread = deviance_real(a, n * x) + deviance_real(b, n * (1.0 - x));
  const real rests = stirling_rest_real(n) - stirling_rest_real(a) - stirling_rest_real(b);
  const real scale = exp(rests - spread) * sqrt(a / n * b / (2.0 * M_PI));
  const bool mirrors = x > (a + 1.0) / (n + 2.0);
  const real p = mirrors ? b : a, q = mirrors ? a : b, y = mirrors ? 1.0 - x : x;
  real fraction = 1.0;
  for (int m = 20 + (int)fmin(8.0 * cbrt(n), 20000.0); m >= 0; m--) {
    fraction = 1.0 - (p + m) / (p + 2 * m) * (n + m) / (p + 2 * m + 1) * y / fraction;
    if (m) fraction = 1.0 + m / (p + 2 * m - 1) * (q - m) / (p + 2 * m) * y / fraction;
  }
  const real part = scale / (p * fraction);
  return mirrors ? 1.0 - part : part;
}
