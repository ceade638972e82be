// Batch, instance and group normalization of (N, C, inner), each with the activation that follows it, if any.
// Sums go in two steps, partial and final, so that one sample with few channels fills the device.
#include "moments.cuh"
#include "rows.cuh"
#include "term.cuh"

// Overwrites partials (3, splits, lines) with counts, means and squares. Each line of `rows` is a set.
// One split is already final, and goes to the means and variances instead.
extern "C" __global__ void partial_moments(const T* __restrict__ x, Acc* __restrict__ partials, Acc* means, Acc* variances, Rows rows,
                                           i64 splits) {
    const i64 count = splits * rows.lines;
    for_each_team(count, rows.team, [&](i64 item, int member) {
        Moments moments{};
        for_split(rows, item, splits, member, [&](auto run) {
            const auto values = run.read(x);
            Acc offset = 0, squares = 0;
#pragma unroll
            for (int i = 1; i < run.SIZE; i++) offset += Acc(values.at[i]) - Acc(values.at[0]);
            const Acc mean = Acc(values.at[0]) + offset / run.SIZE;
#pragma unroll
            for (int i = 0; i < run.SIZE; i++) squares += (Acc(values.at[i]) - mean) * (Acc(values.at[i]) - mean);
            moments.add({run.SIZE, mean, squares});
        });
        moments = moments.of_team(rows.team);
        if (member || item >= count) return;
        if (splits == 1) means[item] = moments.mean, variances[item] = moments.squares / moments.count;
        else moments.store(partials + item, count);
    });
}

// Where partial moments lie in each of their three planes. A set has `runs` runs of `length` of them.
struct Pieces {
    i64 plane;
    i64 sets;
    i64 groups;  // sets of a sample
    i64 runs;
    i64 length;
    i64 steps[4];  // between samples, groups, runs and pieces
};

// Joins each set's partial moments. The variance is the biased one.
extern "C" __global__ void final_moments(const Acc* __restrict__ partials, Acc* mean, Acc* variance, Pieces pieces, int team) {
    for_each_team(pieces.sets, team, [&](i64 set, int member) {
        const Acc* first = partials + set / pieces.groups * pieces.steps[0] + set % pieces.groups * pieces.steps[1];
        Moments moments{};
        for (i64 run = 0; set < pieces.sets && run < pieces.runs; run++) {
            for (i64 piece = member; piece < pieces.length; piece += team) {
                const Acc* place = first + run * pieces.steps[2] + piece * pieces.steps[3];
                moments.add({place[0], place[pieces.plane], place[2 * pieces.plane]});
            }
        }
        moments = moments.of_team(team);
        if (member == 0 && set < pieces.sets) mean[set] = moments.mean, variance[set] = moments.squares / moments.count;
    });
}

extern "C" __global__ void normalize(const T* __restrict__ x, const Acc* means, const Acc* variances, const Acc* weights, const Acc* bias,
                                     T* __restrict__ y, Rows rows, Sets sets) {
    for_each_chunk(rows, [&](i64 number, i64 chunk, int member) {
        const Row row = Row::of(number, sets, means, variances, weights, bias, nullptr);
        for_runs(rows, number, chunk, member, [&](auto run) {
            auto values = run.read(x);
#pragma unroll
            for (int i = 0; i < run.SIZE; i++) values.at[i] = row.value(values.at[i], sets);
            run.write(y, values);
        });
    });
}

// The sum of two terms' values, as at the end of a residual block. The other term has no activation.
extern "C" __global__ void add_terms(const T* __restrict__ x, const Acc* means, const Acc* variances, const Acc* weights, const Acc* bias,
                                     const T* __restrict__ other, const Acc* other_means, const Acc* other_variances,
                                     const Acc* other_weights, const Acc* other_bias, T* __restrict__ y, Rows rows, Sets sets,
                                     Sets other_sets) {
    for_each_chunk(rows, [&](i64 number, i64 chunk, int member) {
        const Row row = Row::of(number, sets, means, variances, weights, bias, nullptr);
        const Row other_row = Row::of(number, other_sets, other_means, other_variances, other_weights, other_bias, nullptr);
        for_runs(rows, number, chunk, member, [&](auto run) {
            auto values = run.read(x), others = run.read(other);
#pragma unroll
            for (int i = 0; i < run.SIZE; i++)
                values.at[i] = T(added(Acc(row.value(values.at[i], sets)), Acc(other_row.normalized(others.at[i]))));
            run.write(y, values);
        });
    });
}

// Overwrites partials (C, samples with statistics of their own, splits, 2); see GradientSums.
extern "C" __global__ void gradient_sums(const T* __restrict__ x, const Acc* means, const Acc* variances, const Acc* weights,
                                         const Acc* bias, const T* __restrict__ grad_output, Acc* __restrict__ partials, Rows rows,
                                         Sets sets, i64 splits) {
    for_each_team(splits * rows.lines, rows.team, [&](i64 item, int member) {
        const i64 split = item / rows.lines, line = item % rows.lines;
        const Row row = Row::of(line, sets, means, variances, weights, bias, nullptr);
        GradientSums sums{};
        for_split(rows, item, splits, member, [&](auto run) {
            const auto values = run.read(x), grads = run.read(grad_output);
#pragma unroll
            for (int i = 0; i < run.SIZE; i++) sums.add(row, values.at[i], grads.at[i], sets);
        });
        const Acc plain = team_sum(sums.plain, rows.team), weighted = team_sum(sums.weighted, rows.team);
        if (member || split >= splits) return;
        const i64 place = (line % sets.channels * (rows.lines / sets.channels) + line / sets.channels) * splits + split;
        reinterpret_cast<GradientSums*>(partials)[place] = {plain, weighted * row.inverse};
    });
}

// Adds up such partial sums in two ways: for each channel to the gradients of the parameters, and with the weights
// applied to their means over each set, (2, sets).
extern "C" __global__ void final_sums(const Acc* __restrict__ partials, const Acc* weights, Acc* grad_weight, Acc* grad_bias,
                                      Acc* grad_means, Sets sets, i64 samples, i64 splits, Acc set_size, int channel_team, int set_team) {
    const i64 pieces = samples * splits, groups = sets.count / samples;
    const GradientSums* all = reinterpret_cast<const GradientSums*>(partials);
    const auto weight_of = [&](i64 channel) { return weights ? weights[channel] : 1; };
    const auto store_means = [&](i64 set, Acc plain, Acc weighted) {
        grad_means[set] = plain / set_size, grad_means[sets.count + set] = weighted / set_size;
    };
    const bool sets_are_channels = sets.rows_each == 1 && samples == 1;
    for_each_team(sets.channels, channel_team, [&](i64 channel, int member) {
        const GradientSums* sums = all + channel * pieces;
        Acc plain = 0, weighted = 0;
        for (i64 at = member; channel < sets.channels && at < pieces; at += channel_team)
            plain += sums[at].plain, weighted += sums[at].weighted;
        plain = team_sum(plain, channel_team), weighted = team_sum(weighted, channel_team);
        if (member || channel >= sets.channels) return;
        grad_bias[channel] = plain, grad_weight[channel] = weighted;
        if (sets_are_channels) store_means(channel, weight_of(channel) * plain, weight_of(channel) * weighted);
    });
    for_each_team(sets_are_channels ? 0 : sets.count, set_team, [&](i64 set, int member) {
        const i64 first_channel = set % groups * sets.rows_each;
        const GradientSums* first = all + set / groups * splits;
        Acc plain = 0, weighted = 0;
        for (i64 at = member; set < sets.count && at < splits * sets.rows_each; at += set_team) {
            const i64 row = at < splits ? 0 : at / splits, channel = first_channel + row;
            const GradientSums sums = first[channel * pieces + (at - row * splits)];
            plain += weight_of(channel) * sums.plain, weighted += weight_of(channel) * sums.weighted;
        }
        plain = team_sum(plain, set_team), weighted = team_sum(weighted, set_team);
        if (member == 0 && set < sets.count) store_means(set, plain, weighted);
    });
}

// With constant statistics and no activation, x is not read.
extern "C" __global__ void input_gradient(const T* __restrict__ x, const T* __restrict__ grad_output, const Acc* means,
                                          const Acc* variances, const Acc* weights, const Acc* bias, const Acc* grad_means,
                                          T* __restrict__ dx, Rows rows, Sets sets) {
    for_each_chunk(rows, [&](i64 number, i64 chunk, int member) {
        const Row row = Row::of(number, sets, means, variances, weights, bias, grad_means);
        for_runs(rows, number, chunk, member, [&](auto run) {
            auto grads = run.read(grad_output), values = grads;
            if (grad_means || KIND >= 0) values = run.read(x);
#pragma unroll
            for (int i = 0; i < run.SIZE; i++) grads.at[i] = row.gradient(values.at[i], grads.at[i], sets, grad_means);
            run.write(dx, grads);
        });
    });
}

DEVICE Acc sum_of_samples(const Acc* values, i64 channel, i64 samples, i64 channels) {
    Acc sum = 0;
    for (i64 at = channel; at < samples * channels; at += channels) sum += values[at];
    return sum;
}

// Moves the running statistics towards the means of (samples, channels), unless one of those is not finite.
// A negative momentum asks for a plain average. One block, so that its threads can agree before they write.
extern "C" __global__ void update_running(Acc* running_mean, Acc* running_variance, i64* batches, const Acc* mean, const Acc* variance,
                                          i64 samples, i64 channels, Acc unbiasing, Acc momentum) {
    const auto new_mean = [&](i64 channel) { return sum_of_samples(mean, channel, samples, channels) / samples; };
    const auto new_variance = [&](i64 channel) { return sum_of_samples(variance, channel, samples, channels) / samples * unbiasing; };
    const Acc share = momentum < 0 ? Acc(1) / (*batches + 1) : momentum;
    int overflowed = 0;
    FOR_EACH(channel, channels) overflowed |= !isfinite(new_mean(channel)) || !isfinite(new_variance(channel));
    if (block_sum(overflowed)) return;
    FOR_EACH(channel, channels) {
        running_mean[channel] = fma(share, new_mean(channel), (1 - share) * running_mean[channel]);
        running_variance[channel] = fma(share, new_variance(channel), (1 - share) * running_variance[channel]);
    }
    if (batches && threadIdx.x == 0) ++*batches;
}
