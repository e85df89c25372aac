// Each sample's weighted loss and its gradient, in double precision as on the CPU.

KERNEL squared_error(unsigned threads, float* gradient, double* losses, const float* outputs,
                     const Label* labels) {
    THREAD(row);
    const double error = double(outputs[row]) - labels[row].value, weight = labels[row].weight;
    gradient[row] = float(2.0 * weight * error);
    losses[row] = weight * (error * error);
}

KERNEL logistic(unsigned threads, float* gradient, double* losses, const float* logits,
                const Label* labels) {
    THREAD(row);
    const double logit = logits[row], weight = labels[row].weight;
    const double normalizer = fmax(logit, 0.0) + log1p(exp(-fabs(logit)));
    const bool is_positive = labels[row].value != 0.0f;
    gradient[row] = float(weight * (exp(logit - normalizer) - is_positive));
    losses[row] = weight * (normalizer - (is_positive ? logit : 0.0));
}

// Each row has `lanes` threads, no more than it has classes. A thread reduces the logits whose
// index is its lane modulo `lanes`.
KERNEL softmax_lanes(unsigned threads, SoftmaxPartial* partials, const float* logits,
                     unsigned classes, unsigned lanes) {
    THREAD(i);
    const float* row = logits + i / lanes * classes;
    float largest = -3.402823466e38f;
    for (unsigned at = i % lanes; at < classes; at += lanes) largest = fmaxf(largest, row[at]);
    double sum = 0.0;
    for (unsigned at = i % lanes; at < classes; at += lanes) sum += exp(double(row[at]) - largest);
    partials[i] = {largest, sum};
}

// Combines the lanes of each row. A row's normalizer is the logarithm of its sum of exp(logit).
KERNEL softmax_rows(unsigned threads, double* normalizers, double* losses,
                    const SoftmaxPartial* partials, const float* logits, const Label* labels,
                    unsigned classes, unsigned lanes) {
    THREAD(row);
    const SoftmaxPartial* row_partials = partials + row * lanes;
    double largest = row_partials[0].largest, sum = 0.0;
    for (unsigned lane = 1; lane < lanes; ++lane) {
        largest = fmax(largest, row_partials[lane].largest);
    }
    for (unsigned lane = 0; lane < lanes; ++lane) {
        sum += row_partials[lane].sum * exp(row_partials[lane].largest - largest);
    }
    const double normalizer = largest + log(sum);
    const Label label = labels[row];
    normalizers[row] = normalizer;
    losses[row] = label.weight * (normalizer - logits[row * classes + unsigned(label.value)]);
}

KERNEL softmax_back(unsigned threads, float* gradient, const double* normalizers,
                    const float* logits, const Label* labels, unsigned classes) {
    THREAD(i);
    const unsigned row = i / classes;
    const bool is_label = i % classes == unsigned(labels[row].value);
    gradient[i] = float(labels[row].weight * (exp(logits[i] - normalizers[row]) - is_label));
}

