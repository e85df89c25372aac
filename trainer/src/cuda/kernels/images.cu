// Max pooling and local response normalization. Neighbouring threads have neighbouring pixels.

// `argmax` receives the pixel of each window's first largest value.
KERNEL max_pool(unsigned threads, float* output, unsigned* argmax, const float* input,
                unsigned height, unsigned width, unsigned pooled_height, unsigned pooled_width,
                unsigned size, unsigned stride) {
    THREAD(i);
    const unsigned line = i / pooled_width;
    const unsigned top = line % pooled_height * stride, bottom = min(height, top + size);
    const unsigned left = i % pooled_width * stride, right = min(width, left + size);
    const float* plane = input + line / pooled_height * height * width;
    unsigned winner = top * width + left;
    float largest = plane[winner];
    for (unsigned y = top; y < bottom; ++y) {
        for (unsigned x = left; x < right; ++x) {
            const float value = plane[y * width + x];
            if (beats(value, largest)) {
                largest = value;
                winner = y * width + x;
            }
        }
    }
    output[i] = largest;
    argmax[i] = winner;
}

// Each pixel of the input looks at the windows that cover it.
KERNEL max_pool_back(unsigned threads, OutputSpan target, const float* gradient,
                     const unsigned* argmax, unsigned height, unsigned width,
                     unsigned pooled_height, unsigned pooled_width, unsigned size,
                     unsigned stride) {
    THREAD(i);
    const unsigned line = i / width, x = i % width, y = line % height;
    const unsigned plane = line / height * pooled_height * pooled_width;
    const unsigned top = y < size ? 0 : (y - size) / stride + 1;
    const unsigned left = x < size ? 0 : (x - size) / stride + 1;
    float sum = 0.0f;
    for (unsigned row = top; row < pooled_height && row * stride <= y; ++row) {
        for (unsigned column = left; column < pooled_width && column * stride <= x; ++column) {
            const unsigned window = plane + row * pooled_width + column;
            if (argmax[window] == y * width + x) sum += gradient[window];
        }
    }
    target.put(i, sum);
}

// Sums the values, or their squares, over the channels within `reach` of value i's channel, in the
// same pixel.
template <bool squares>
__device__ inline float add_neighbours(const float* values, unsigned i, unsigned channels,
                                       unsigned pixels, unsigned reach) {
    const unsigned channel = i / pixels % channels;
    const unsigned below = min(channel, reach), above = min(channels - 1 - channel, reach);
    float sum = 0.0f;
    for (unsigned at = i - below * pixels; at <= i + above * pixels; at += pixels) {
        sum += squares ? values[at] * values[at] : values[at];
    }
    return sum;
}

// Computes base^-beta, with a shortcut for the usual beta.
__device__ inline float damping(float base, float beta) {
    if (beta != 0.75f) return powf(base, -beta);
    const float root = rsqrtf(base);
    return root * sqrtf(root);
}

// x × (1 + weight × Σx²)^−beta
KERNEL lrn(unsigned threads, float* output, const float* input, unsigned channels,
           unsigned pixels, unsigned reach, float weight, float beta) {
    THREAD(i);
    const float base = 1.0f + weight * add_neighbours<true>(input, i, channels, pixels, reach);
    output[i] = input[i] * damping(base, beta);
}

// Splits the gradient in two. The part that goes straight to the same value replaces `gradient`,
// and the part that goes to each neighbour is written to `shares`.
KERNEL lrn_split(unsigned threads, float* shares, float* gradient, const float* input,
                 unsigned channels, unsigned pixels, unsigned reach, float weight, float beta) {
    THREAD(i);
    const float base = 1.0f + weight * add_neighbours<true>(input, i, channels, pixels, reach);
    const float direct = gradient[i] * damping(base, beta), share = direct * input[i] / base;
    gradient[i] = direct;
    shares[i] = share;
}

KERNEL lrn_back(unsigned threads, OutputSpan target, const float* direct, const float* shares,
                const float* input, unsigned channels, unsigned pixels, unsigned reach,
                float weight) {
    THREAD(i);
    const float neighbours = add_neighbours<false>(shares, i, channels, pixels, reach);
    target.put(i, direct[i] - weight * input[i] * neighbours);
}

