// The dot products of all pairs of a sample's vectors. A row of the input has `count` vectors of
// `width` values. The pairs are in the order (1, 0), (2, 0), (2, 1), (3, 0) and so on.

// The number of pairs among `count` vectors. Twice that number fits 32 bits, as a buffer holds them.
__device__ inline unsigned pairs_among(unsigned count) { return count * (count - 1) / 2; }

// Multiplies each vector with the sum of the earlier ones. There is a thread for each row.
KERNEL sum_of_pairs(unsigned threads, float* output, const float* input, unsigned count,
                    unsigned width) {
    THREAD(row);
    const float* vectors = input + row * count * width;
    float sum = 0.0f;
    for (unsigned column = 0; column < width; ++column) {
        float earlier = 0.0f, products = 0.0f;
        for (unsigned vector = 0; vector < count; ++vector) {
            const float value = vectors[vector * width + column];
            products += value * earlier;
            earlier += value;
        }
        sum += products;
    }
    output[row] = sum;
}

// A thread writes one column of all the vectors of a row.
KERNEL sum_of_pairs_back(unsigned threads, OutputSpan target, const float* gradient,
                         const float* input, unsigned count, unsigned width) {
    THREAD(i);
    const unsigned row = i / width, first = row * count * width + i % width;
    float total = 0.0f;
    for (unsigned vector = 0; vector < count; ++vector) total += input[first + vector * width];
    for (unsigned vector = 0; vector < count; ++vector) {
        const unsigned at = first + vector * width;
        target.put(at, gradient[row] * (total - input[at]));
    }
}

// There is a thread for each pair of each row.
KERNEL dot_pairs(unsigned threads, float* output, const float* input, unsigned count,
                 unsigned width) {
    THREAD(i);
    const float* vectors = input + i / pairs_among(count) * count * width;
    unsigned later = 1, earlier = i % pairs_among(count);
    while (earlier >= later) earlier -= later++;
    float sum = 0.0f;
    for (unsigned column = 0; column < width; ++column) {
        sum += vectors[later * width + column] * vectors[earlier * width + column];
    }
    output[i] = sum;
}

// There is a thread for each value of the input.
KERNEL dot_pairs_back(unsigned threads, OutputSpan target, const float* gradient,
                      const float* input, unsigned count, unsigned width) {
    THREAD(i);
    const unsigned row = i / width / count, own = i / width % count;
    const float* column = input + row * count * width + i % width;
    const float* pairs = gradient + row * pairs_among(count);
    float sum = 0.0f;
    for (unsigned other = 0; other < count; ++other) {
        if (other == own) continue;
        const unsigned pair = other < own ? pairs_among(own) + other : pairs_among(other) + own;
        sum += pairs[pair] * column[other * width];
    }
    target.put(i, sum);
}
