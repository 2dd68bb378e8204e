#pragma once

#include <utility>
#include <vector>

#include "jagrec/dist/staging.hpp"
#include "jagrec/train/optimizer.hpp"

namespace jagrec::detail {

/// Gives each row a bag of one id, which is a bad one unless the row was read. So no size depends on the data.
struct RowsThatWereRead {
  const float* reads;
  Index rows;
  Index* ids;
  Index* offsets;

  JAGREC_HOST_DEVICE void operator()(Index row) const {
    offsets[row] = row;
    if (row < rows) ids[row] = reads[row] > 0 ? row : -1;
  }
};

/// Sums over the ranks the gradients of the parameters that each has a copy of, in one all-reduce. A replicated table
/// also sums how often each row was read, so that a row which no rank read is left alone, as in one process.
template <Eager B>
class GradientSum {
 public:
  /// Collective. The gradients of this rank's own `blocks` are complete already.
  static Gradients<B> over_ranks(const Communicator& communicator, const Gradients<B>& gradients,
                                 const TableBlocks& blocks) {
    std::vector<Tensor<float, B>> parts;
    for (const auto& [path, gradient] : gradients) {
      if (blocks.contains(path)) continue;
      parts.push_back(gradient.sparse_.empty() ? Tensor<float, B>(gradient.dense_) : gradient.to_dense());
      if (gradient.is_sparse()) parts.push_back(count_reads(gradient));
    }
    if (parts.empty()) return gradients;
    parts = sum(communicator, parts);

    std::vector<Gradient<B>> summed = gradients.values();
    auto part = parts.begin();
    for (Index i = 0; i < gradients.size(); ++i) {
      if (blocks.contains(gradients.keys()[i])) continue;
      Gradient<B>& gradient = summed[i];
      const Tensor<float, B>& total = *part++;
      if (gradient.is_sparse()) {
        gradient.sparse_ = {rows_of(total, *part++)};
        continue;
      }
      gradient.dense_ = total;
      // A term of no rows still says that this is a table, which has a rule of its own.
      if (!gradient.sparse_.empty())
        gradient.sparse_ = {rows_of(total, Tensor<float, B>::zeros({total.size(0)}, total.backend()))};
    }
    return {gradients.keys(), std::move(summed)};
  }

 private:
  /// The gradient of a table of one column, if every output's gradient were 1 and no id had a weight.
  static Tensor<float, B> count_reads(Gradient<B> gradient) {
    const B backend = gradient.backend();
    state_of(gradient.parameter_).type = {DType::float32, {gradient.parameter_.size(0), 1}};
    for (SparseTerm<AnyTensor<B>>& term : gradient.sparse_) {
      const Index rows = term.output_gradient.size(0);
      term.output_gradient = Tensor<float, B>(std::vector<float>(rows, 1), backend).reshape({rows, 1});
      term.feature.column = 0;
      term.bags[JaggedSlot::weights] = {};
    }
    return gradient.to_dense();
  }

  /// The rows of a table's whole gradient that were read, as a lookup with a bag for each row would give them.
  static SparseTerm<AnyTensor<B>> rows_of(const Tensor<float, B>& total, const Tensor<float, B>& reads) {
    const Index rows = total.size(0);
    const auto ids = Tensor<Index, B>::empty({rows}, total.backend());
    const auto offsets = Tensor<Index, B>::empty({rows + 1}, total.backend());
    for_each_item(total.backend(), rows + 1, 1,
                  RowsThatWereRead{reads.data(), rows, ids.mutable_data(), offsets.mutable_data()});
    SparseTerm<AnyTensor<B>> term{FeaturePlacement{.key_count = 1}, total};
    term.feature.bad_ids = BadIds::skip;
    term.bags[JaggedSlot::values] = ids;
    term.bags[JaggedSlot::offsets] = offsets;
    return term;
  }

  /// Views of one buffer.
  static std::vector<Tensor<float, B>> sum(const Communicator& communicator,
                                           const std::vector<Tensor<float, B>>& parts) {
    Index count = 0;
    for (const Tensor<float, B>& part : parts) count += part.numel();
    const auto buffer = Tensor<float, B>::empty({count}, parts.front().backend());
    std::vector<Tensor<float, B>> views;
    Index first = 0;
    for (const Tensor<float, B>& part : parts) {
      views.push_back(buffer.rows(std::exchange(first, first + part.numel()), part.numel()).reshape(part.shape()));
      part.copy_to(views.back().mutable_data());
    }
    all_reduce(buffer.backend(), communicator, ref_of(buffer));
    return views;
  }
};

}  // namespace jagrec::detail
