// summarise of windows.py, with one block for each series of at most MOST_SAMPLES samples.

enum Figure { SAMPLE_COUNT, LATEST, MEAN, EMA, SLOPE, P50, P90, FIGURES };  // as in WindowSummary
enum Sum { COUNT, TIME, TIME_SQUARED, RISE, RISE_BY_TIME, WEIGHT, RISE_BY_WEIGHT, SUMS };

constexpr int INFINITY_BITS = 0x7f800000, NAN_BITS = 0x7fc00000;

__device__ inline bool is_present(float sample) {
    return (__float_as_int(sample) & INFINITY_BITS) != INFINITY_BITS;
}

__device__ inline double quantile(const float* sorted, int count, double share) {
    const double position = (count - 1) * share;
    const int index = (int)position;
    const double below = sorted[index], above = sorted[index + 1 < count ? index + 1 : index];
    return below + (above - below) * (position - index);
}

extern "C" __global__ void windows(const float* samples, int length, double half_life, float* summaries) {
    __shared__ float series[MOST_SAMPLES];
    __shared__ double sums[SUMS][THREADS];
    __shared__ float figures[FIGURES];
    __shared__ int last;
    const int thread = threadIdx.x;
    const unsigned long long row = blockIdx.x;
    const float missing = __int_as_float(INFINITY_BITS);  // it sorts last

    if (thread == 0) last = -1;
    if (thread < FIGURES) figures[thread] = thread == SAMPLE_COUNT ? 0.0f : __int_as_float(NAN_BITS);
    __syncthreads();
    int own_last = -1;
    for (int i = thread; i < length; i += THREADS) {
        const float sample = samples[row * length + i];
        series[i] = is_present(sample) ? sample : missing;
        if (is_present(sample)) own_last = i;
    }
    atomicMax(&last, own_last);
    __syncthreads();

    // In double and from the latest sample, so that a large level does not swamp a small trend.
    const double latest = last < 0 ? 0.0 : series[last];
    double own[SUMS] = {};
    for (int i = thread; i <= last; i += THREADS) {
        if (!is_present(series[i])) continue;
        const double time = i, rise = series[i] - latest, weight = exp2((i - last) / half_life);
        own[COUNT] += 1;
        own[TIME] += time;
        own[TIME_SQUARED] += time * time;
        own[RISE] += rise;
        own[RISE_BY_TIME] += rise * time;
        own[WEIGHT] += weight;
        own[RISE_BY_WEIGHT] += rise * weight;
    }
    for (int sum = 0; sum < SUMS; ++sum) sums[sum][thread] = own[sum];
    __syncthreads();
    for (int half = THREADS / 2; half > 0; half /= 2) {
        if (thread < half)
            for (int sum = 0; sum < SUMS; ++sum) sums[sum][thread] += sums[sum][thread + half];
        __syncthreads();
    }
    block_sort(series, last + 1, missing);

    if (thread == 0 && last >= 0) {
        const double count = sums[COUNT][0], time = sums[TIME][0], rise = sums[RISE][0];
        const double covariance = count * sums[RISE_BY_TIME][0] - time * rise;
        const double variance = count * sums[TIME_SQUARED][0] - time * time;
        figures[SAMPLE_COUNT] = count;
        figures[LATEST] = latest;
        figures[MEAN] = latest + rise / count;
        figures[EMA] = latest + sums[RISE_BY_WEIGHT][0] / sums[WEIGHT][0];
        if (count > 1) figures[SLOPE] = covariance / variance;
        figures[P50] = quantile(series, (int)count, 0.5);
        figures[P90] = quantile(series, (int)count, 0.9);
    }
    __syncthreads();
    if (thread < FIGURES) summaries[row * FIGURES + thread] = figures[thread];
}
