// Dot products and cosines.

__device__ inline double dot(const float* left, const float* right, unsigned width) {
    double sum = 0.0;
    for (unsigned at = 0; at < width; ++at) sum += double(left[at]) * right[at];
    return sum;
}

KERNEL dot_rows(unsigned threads, float* output, const float* left, const float* right,
                unsigned width, float factor) {
    THREAD(row);
    output[row] = factor * float(dot(left + row * width, right + row * width, width));
}

// Computes 1 / length for each row, or zero for a row that is shorter than `min_length`.
KERNEL inverse_lengths(unsigned threads, float* output, const float* input, unsigned width,
                       float min_length) {
    THREAD(row);
    const double length = sqrt(dot(input + row * width, input + row * width, width));
    output[row] = length < min_length ? 0.0f : float(1.0 / length);
}

KERNEL scale_rows(unsigned threads, OutputSpan target, const float* source, const float* factors,
                  unsigned width, float factor) {
    THREAD(i);
    target.put(i, factor * factors[i / width] * source[i]);
}

// `projections` has each row's dot product of the gradient and the unit vector.
KERNEL normalize_back(unsigned threads, OutputSpan target, const float* gradient,
                      const float* units, const float* projections, const float* inverses,
                      unsigned width) {
    THREAD(i);
    const unsigned row = i / width;
    target.put(i, inverses[row] * (gradient[i] - projections[row] * units[i]));
}

// Subtracts the logQ corrections, which may be null. Masks the logits of the other samples that
// have a row's own item.
KERNEL correct_pairs(unsigned threads, float* logits, const Item* items, const float* corrections,
                     unsigned first_row, unsigned columns, float masked_logit) {
    THREAD(i);
    const unsigned row = first_row + i / columns, column = i % columns;
    if (column != row && items[column] == items[row]) {
        logits[i] = masked_logit;
    } else if (corrections) {
        logits[i] -= corrections[column];
    }
}
