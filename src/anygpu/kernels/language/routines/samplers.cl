// The samplers read Philox's words in the order of TensorFlow's CPU kernels, so they give the same
// samples. Those kernels make a 52-bit number of each half of a block, and use the second first.
// In float32 it is rounded, but kept below 1.
real unit_real(ulong key, ulong low, ulong high, ulong block, ulong part) {
  low += block;
  high += low < block;
  const ulong top = philox(key, low, high, 2 * part) & 0xfffffu;
  const ulong bits = top << 32 | philox(key, low, high, 2 * part + 1);
  return fmin((real)bits / 4503599627370496.0, 1.0 - 0.5 * EPSILON);
}

// One of a block's two Box-Muller samples.
real normal_real(ulong key, ulong low, ulong high, ulong block, ulong part) {
  const real radius = sqrt(-2.0 * log(fmax(unit_real(key, low, high, block, 0), 1.0e-7)));
  const real turns = 2.0 * unit_real(key, low, high, block, 1);
  return radius * (part ? cospi(turns) : sinpi(turns));
}

// Of the normal samples from this counter on, number `which` among those within 2.
real draw_within_two_real(ulong key, ulong low, ulong high, real which) {
  for (int k = 0;; k++) {
    const real x = normal_real(key, low, high, k / 2, k % 2);
    if (fabs(x) < 2.0 && (which -= 1.0) < 0.0) return x;
  }
}

// Marsaglia and Tsang (2000). Normal and uniform numbers each take the next free block.
real draw_gamma_real(ulong key, ulong low, ulong high, real alpha) {
  if (alpha == 1.0) return -log1p(-unit_real(key, low, high, 0, 1));
  const real d = alpha + (alpha < 1.0 ? 2.0 / 3 : -1.0 / 3), c = 1.0 / 3 / sqrt(d);
  if (!(d > 0.0) || isinf(d)) return d > 0.0 ? d : NAN;
  for (int normals = 0, units = 0, blocks = 0, of_normals, of_units;;) {
    if (normals++ % 2 == 0) of_normals = blocks++;
    const real x = normal_real(key, low, high, of_normals, normals % 2), t = c * x;
    if (t <= -1.0) continue;
    if (units++ % 2 == 0) of_units = blocks++;
    const real u = unit_real(key, low, high, of_units, units % 2);
    const real sample = d + d * t * (3.0 + t * (3.0 + t));
    const real cubed = t < -0.25 ? d * (1.0 + t) * (1.0 + t) * (1.0 + t) : sample;
    if (u >= 1.0 - 0.0331 * x * x * x * x && log(u) >= 0.5 * x * x - deviance_real(d, cubed))
      continue;
    if (alpha >= 1.0) return cubed;
    if (units++ % 2 == 0) of_units = blocks;
    return cubed * pow(unit_real(key, low, high, of_units, units % 2), 1.0 / alpha);
  }
}

// Knuth's product for a small rate, else Hoermann's transformed rejection (1993).
real draw_poisson_real(ulong key, ulong low, ulong high, real rate) {
  if (!(rate < INFINITY)) return rate;
  if (rate < 10.0) {
    real product = 1.0;
    for (int k = 0;; k++)
      if ((product *= unit_real(key, low, high, k / 2, 1 - k % 2)) <= exp(-rate)) return k;
  }
  const real b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b, whole = floor(rate);
  for (int block = 0;; block++) {
    const real u = unit_real(key, low, high, block, 1) - 0.5, edge = 0.5 - fabs(u);
    const real v = unit_real(key, low, high, block, 0);
    const real k = whole + floor((2.0 * a / edge + b) * u + (rate - whole) + 0.43);
    if (edge >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0)) return k;
    if (k < 0.0 || (edge < 0.013 && v > edge)) continue;
    const real height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b);
    if (log(height) <= log_poisson_real(k, rate)) return k;
  }
}

// For p up to 1/2: a sum of geometric waits for a small mean, else Hoermann's BTRS (1993).
real successes_real(ulong key, ulong low, ulong high, real count, real p) {
  const real mean = count * p;
  if (mean < 10.0) {
    real trials = 0.0;
    for (int k = 0;; k++) {
      trials += ceil(log(unit_real(key, low, high, k / 2, 1 - k % 2)) / log1p(-p));
      if (!(trials <= count)) return k;
    }
  }
  const real spread = sqrt(mean * (1.0 - p)), b = 1.15 + 2.53 * spread, whole = floor(mean);
  const real a = -0.0873 + 0.0248 * b + 0.01 * p, part = fma(count, p, -whole);
  const real mode = whole + floor(part + p), misses = count - mean;
  const real peak = log_poisson_real(mode, mean) + log_poisson_real(count - mode, misses);
  for (int block = 0;; block++) {
    const real u = unit_real(key, low, high, block, 1) - 0.5, edge = 0.5 - fabs(u);
    const real v = unit_real(key, low, high, block, 0);
    const real k = whole + floor((2.0 * a / edge + b) * u + part + 0.5);
    if (edge >= 0.07 && v <= 0.92 - 4.2 / b) return k;
    if (k < 0.0 || k > count) continue;
    const real height = v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b);
    if (log(height) <= log_poisson_real(k, mean) + log_poisson_real(count - k, misses) - peak)
      return k;
  }
}

real draw_binomial_real(ulong key, ulong low, ulong high, real count, real p) {
  if (count <= 0.0 || p <= 0.0) return 0.0;
  if (p >= 1.0 || !(count < INFINITY)) return count;
  if (isnan(p)) return p;
  const real rarer = successes_real(key, low, high, count, fmin(p, 1.0 - p));
  return p <= 0.5 ? rarer : count - rarer;
}

// A standard normal sample between two bounds, with Robert's three proposals (1995).
real draw_between_real(ulong key, ulong low, ulong high, real lowest, real highest) {
  const real side = lowest < -highest ? -1.0 : 1.0;
  const real start = side > 0.0 ? lowest : -highest, end = side > 0.0 ? highest : -lowest;
  if (!(start < end)) return start == end ? lowest : NAN;
  const real near = fmax(start, 0.0), rate = 0.5 * near + hypot(0.5 * near, 1.0);
  for (int block = 0;; block++) {
    const real u = unit_real(key, low, high, block, 0), v = unit_real(key, low, high, block, 1);
    if ((end - start) * rate < 1.5) {
      const real x = start + u * (end - start);
      if (log(v) <= (near - x) * (0.5 * near + 0.5 * x)) return side * x;
    } else if (start < 0.0) {
      const real x = normal_real(key, low, high, block, 0);
      if (x >= start && x <= end) return side * x;
    } else {
      const real beyond = -log1p(-u) / rate, miss = beyond - 1.0 / rate;
      if (start + beyond <= end && log(v) <= -0.5 * miss * miss) return side * (start + beyond);
    }
  }
}
