#pragma once

#include <cstdint>
#include <jagrec/jagrec.hpp>

namespace benchmarks {

template <class B>
struct Samples {
  jagrec::Tensor<float, B> features;
  jagrec::KeyedJaggedTensor<std::int64_t, B> ids;
  jagrec::Tensor<float, B> labels;
  JAGREC_FIELDS(features, ids, labels)
};

template <class B>
struct ClickLoss {
  jagrec::DLRM<B> dlrm;
  JAGREC_FIELDS(dlrm)

  jagrec::Tensor<float, B> operator()(const Samples<B>& batch) const {
    return binary_cross_entropy_with_logits(dlrm(batch.features, batch.ids), batch.labels);
  }
};

}  // namespace benchmarks
