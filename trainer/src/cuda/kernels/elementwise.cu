// Activations, biases, dropout and copies. A vector counts as an image of one pixel.

__device__ inline float apply(Activation function, float x) {
    switch (function) {
        case Activation::relu: return x < 0.0f ? 0.0f : x;  // Not fmaxf, which would hide a NaN.
        case Activation::tanh: return tanhf(x);
        case Activation::sigmoid: return 1.0f / (1.0f + expf(-x));
        default: return x;
    }
}

// The activation's derivative, in terms of its output y.
__device__ inline float slope(Activation function, float y) {
    switch (function) {
        case Activation::relu: return y > 0.0f ? 1.0f : 0.0f;
        case Activation::tanh: return 1.0f - y * y;
        case Activation::sigmoid: return y * (1.0f - y);
        default: return 1.0f;
    }
}

KERNEL scale(unsigned threads, OutputSpan target, const float* source, float factor) {
    THREAD(i);
    target.put(i, factor * source[i]);
}

KERNEL multiply(unsigned threads, OutputSpan target, const float* left, const float* right) {
    THREAD(i);
    target.put(i, left[i] * right[i]);
}

// Adds the bias and applies the activation. The input may be the output, and the bias may be null.
KERNEL activate(unsigned threads, float* output, const float* input, const float* bias,
                unsigned channels, unsigned pixels, Activation function) {
    THREAD(i);
    output[i] = apply(function, bias ? input[i] + bias[i / pixels % channels] : input[i]);
}

KERNEL activate_back(unsigned threads, OutputSpan target, const float* gradient,
                     const float* output, Activation function) {
    THREAD(i);
    target.put(i, gradient[i] * slope(function, output[i]));
}

// Takes the gradient back through the activation in place, and in the same pass adds up each chunk
// of its rows. `sums` gets a row for each chunk and pixel, with a column for each channel.
KERNEL bias_back(unsigned threads, float* __restrict__ sums, float* __restrict__ gradient,
                 const float* __restrict__ output, unsigned rows, unsigned chunk,
                 unsigned channels, unsigned pixels, Activation function) {
    THREAD(i);
    const unsigned width = channels * pixels, part = i / width, column = i % width;
    const unsigned end = min(rows, part * chunk + chunk);
    float sum = 0.0f;
    for (unsigned row = part * chunk; row < end; ++row) {
        const unsigned at = row * width + column;
        const float value = gradient[at] * slope(function, output[at]);
        gradient[at] = value;
        sum += value;
    }
    sums[(part * pixels + column % pixels) * channels + column / pixels] = sum;
}

// Adds up each chunk of rows into one row.
KERNEL add_rows(unsigned threads, OutputSpan target, const float* source, unsigned rows,
                unsigned chunk, unsigned width) {
    THREAD(i);
    const unsigned first = i / width * chunk, end = min(rows, first + chunk), column = i % width;
    float sum = 0.0f;
    for (unsigned row = first; row < end; ++row) sum += source[row * width + column];
    target.put(i, sum);
}

// MurmurHash3's last step.
__device__ inline unsigned mix(unsigned word) {
    word = (word ^ (word >> 16)) * 0x85ebca6bu;
    word = (word ^ (word >> 13)) * 0xc2b2ae35u;
    return word ^ (word >> 16);
}

// Drops the same values as the CPU. For that, values are numbered through the whole batch, starting
// at `first` on this GPU, and an image's values are numbered channels-last.
KERNEL dropout(unsigned threads, OutputSpan target, const float* source, unsigned key_low,
               unsigned key_high, unsigned threshold, float keep_scale, unsigned first,
               unsigned channels, unsigned pixels) {
    THREAD(i);
    const unsigned plane = i / pixels;
    const unsigned number = (plane / channels * pixels + i % pixels) * channels + plane % channels;
    const unsigned random = mix(mix((first + number) ^ key_low) ^ key_high);
    target.put(i, source[i] * (random < threshold ? 0.0f : keep_scale));
}

KERNEL copy_columns(unsigned threads, OutputSpan target, unsigned target_width,
                    unsigned target_column, const float* source, unsigned source_width,
                    unsigned source_column, unsigned width) {
    THREAD(i);
    const unsigned row = i / width, column = i % width;
    target.put(row * target_width + target_column + column,
               source[row * source_width + source_column + column]);
}

KERNEL pick_columns(unsigned threads, float* output, const float* source, unsigned source_width,
                    const unsigned* columns, unsigned width) {
    THREAD(i);
    output[i] = source[i / width * source_width + columns[i % width]];
}

