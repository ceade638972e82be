// A Term (specs/pending.py): normalizing and activating one element, and the way back. KIND is -1 without an activation.
// Each step rounds to T, so the results are those of a kernel for each step.
#pragma once
#include "activation.cuh"

// A set is the elements that share a mean and a variance. Row n * channels + c belongs to the set row / rows_each % count.
struct Sets {
    i64 channels;
    i64 rows_each;
    i64 count;
    Acc eps;
    Acc factor;  // of the activation
    Acc threshold;
};

// What the elements of one row have in common.
struct alignas(16) Row {
    Acc mean, scale, shift, inverse, weight, offset, slope;

    // Any of the arrays may be null. Without `grad_means`, the statistics were constants.
    DEVICE static Row of(i64 row, const Sets& sets, const Acc* means, const Acc* variances, const Acc* weights, const Acc* bias,
                         const Acc* grad_means) {
        const i64 set = row / sets.rows_each % sets.count, channel = row % sets.channels;
        const Acc inverse = means ? 1 / sqrt(variances[set] + sets.eps) : 1, weight = weights ? weights[channel] : 1;
        const Acc offset = grad_means ? grad_means[set] : 0, slope = grad_means ? grad_means[sets.count + set] * inverse : 0;
        const Acc shift = !bias ? 0 : means ? bias[channel] : Acc(T(bias[channel]));  // a convolution's bias has its type
        return {means ? means[set] : 0, inverse * weight, shift, inverse, weight, offset, slope};
    }

    DEVICE T normalized(T x) const { return T(fma(Acc(x) - mean, scale, shift)); }

    DEVICE T value(T x, const Sets& sets) const {
        return KIND < 0 ? normalized(x) : T(activated(Acc(normalized(x)), sets.factor, sets.threshold));
    }

    // From the gradient of the value to that of the normalized x.
    DEVICE Acc before_activation(T x, T grad, const Sets& sets) const {
        if (KIND < 0) return Acc(grad);
        const T saved = NEEDS_OUTPUT && KIND != RELU ? value(x, sets) : normalized(x);
        return Acc(T(gradient_at(Acc(saved), Acc(grad), sets.factor, sets.threshold)));
    }

    DEVICE T gradient(T x, T grad, const Sets& sets, bool measured) const {
        const Acc through_statistics = measured ? fma(slope, Acc(x) - mean, offset) : 0;
        return T(inverse * fma(weight, before_activation(x, grad, sets), -through_statistics));
    }
};

// The compiler may not merge these with the activation's last product, which would then go unrounded.
DEVICE float added(float a, float b) { return __fadd_rn(a, b); }
DEVICE double added(double a, double b) { return __dadd_rn(a, b); }

// What a normalization's gradient needs of a row: the sum of the gradient before the activation, and that of its product
// with the normalized input. The second is stored times `Row::inverse`. Whichever kernel takes them, they go into an array
// (C, pieces, 2), where each sample has a run of pieces; final_sums (normalization.cu) adds those up.
struct alignas(2 * sizeof(Acc)) GradientSums {
    Acc plain, weighted;

    DEVICE void add(const Row& row, T x, T grad_of_value, const Sets& sets) {
        const Acc grad = row.before_activation(x, grad_of_value, sets);
        plain = added(plain, grad), weighted = fma(grad, Acc(x) - row.mean, weighted);
    }
};
