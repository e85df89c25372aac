// Layers whose shape the batch's keys decide. Row r owns the entries or vectors from starts[r] up
// to starts[r + 1].

// Multiplies a sparse matrix in CSR form by a dense one.
KERNEL sparse_product(unsigned threads, OutputSpan target, const unsigned* starts,
                      const Entry* entries, const float* source, unsigned width) {
    THREAD(i);
    const unsigned row = i / width, column = i % width, end = starts[row + 1];
    float sum = 0.0f;
    for (unsigned at = starts[row]; at < end; ++at) {
        sum += entries[at].weight * source[entries[at].column * width + column];
    }
    target.put(i, sum);
}

// Adds up each run of vectors.
KERNEL sum_of_runs(unsigned threads, OutputSpan target, const unsigned* starts, const float* input,
                   unsigned width) {
    THREAD(i);
    const unsigned run = i / width, column = i % width, end = starts[run + 1];
    float sum = 0.0f;
    for (unsigned vector = starts[run]; vector < end; ++vector) sum += input[vector * width + column];
    target.put(i, sum);
}

// Takes the elementwise maximum of each run of vectors. An empty run gives zeros.
KERNEL max_of_runs(unsigned threads, float* output, const unsigned* starts, const float* input,
                   unsigned width) {
    THREAD(i);
    const unsigned run = i / width, column = i % width, first = starts[run], end = starts[run + 1];
    float largest = 0.0f;
    for (unsigned vector = first; vector < end; ++vector) {
        const float value = input[vector * width + column];
        if (vector == first || beats(value, largest)) largest = value;
    }
    output[i] = largest;
}

// The first value that equals the largest gets the gradient. The runs cover the input.
KERNEL max_of_runs_back(unsigned threads, OutputSpan target, const float* gradient,
                        const float* output, const unsigned* starts, const float* input,
                        unsigned width) {
    THREAD(i);
    const unsigned run = i / width, column = i % width, end = starts[run + 1];
    const float largest = output[i];
    float remaining = gradient[i];
    for (unsigned vector = starts[run]; vector < end; ++vector) {
        const unsigned at = vector * width + column;
        const bool is_largest = input[at] == largest;
        target.put(at, is_largest ? remaining : 0.0f);
        if (is_largest) remaining = 0.0f;
    }
}

