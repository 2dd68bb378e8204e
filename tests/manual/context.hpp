#pragma once

// What the manual's code takes as given. It is only compiled, so nothing is defined. Each page has a namespace.

#include <cstdint>
#include <iostream>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/datasets/movielens.hpp>
#include <jagrec/dist/mpi.hpp>
#include <jagrec/dist/nccl.cuh>
#include <jagrec/interop/arrow.hpp>
#include <jagrec/jagrec.cuh>
#include <span>
#include <string>
#include <vector>

#include "tests/support/arrow_abi.hpp"

namespace manual {

template <class B>
using IdsOn = jagrec::KeyedJaggedTensor<std::int64_t, B>;
template <class B>
using Batch = jagrec::CriteoBatch<B>;

template <class B>
struct Scorer {
  jagrec::EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const IdsOn<B>& sparse) const { return bags(sparse).values(); }
};

template <class B>
struct Loss {
  Scorer<B> scorer;
  JAGREC_FIELDS(scorer)

  auto operator()(const IdsOn<B>& sparse) const { return mean(scorer(sparse)); }
};

struct Source {
  std::optional<IdsOn<jagrec::Cpu>> next();
};

extern const std::string path;
extern const jagrec::Tensor<float> dense;
extern const IdsOn<jagrec::Cpu> ids;
extern const jagrec::EmbeddingBagCollection<> bags;
extern const Scorer<jagrec::Cpu> model;
extern const Loss<jagrec::Cpu> loss;
extern const Batch<jagrec::Cpu> batch;
extern const jagrec::Exported<> exported;
extern const jagrec::Program<> program;
extern Source source;

namespace cuda_page {
extern const int local_rank;
extern const jagrec::MpiSession mpi;
extern const Scorer<jagrec::Cpu> cpu_model;
extern const IdsOn<jagrec::Cpu> reader_batch, longest_batch;
}  // namespace cuda_page

namespace deltas_page {
extern jagrec::TrainPipeline<Loss<jagrec::Cpu>> pipeline;
}

namespace embeddings_page {
extern const IdsOn<jagrec::Cpu> weighted_ids;
extern const jagrec::EmbeddingBagCollection<> weighted_bags;
}  // namespace embeddings_page

namespace export_page {
extern const jagrec::DLRM<> model;
}

namespace leaves_page {
using jagrec::dynamic;
using enum jagrec::DType;
extern const std::string metadata, spec;
extern const std::vector<jagrec::TensorType> types;
extern const jagrec::Dict<std::string> texts;
extern const std::vector<std::string> parameter_values, input_values;
}  // namespace leaves_page

namespace serving_page {
extern const jagrec::Keys keys;
extern const std::span<const std::int64_t> values, offsets;
extern const ArrowSchema list_schema, batch_schema;
extern const ArrowArray list_array, record_batch;
}  // namespace serving_page

namespace sharding_page {
Scorer<jagrec::Cpu> make_model();
extern Source this_ranks_source;
extern const IdsOn<jagrec::Cpu> example;
}  // namespace sharding_page

namespace sparse_page {
extern const jagrec::KeyedTensor<float> pooled, dense;
}

namespace state_dicts_page {
extern const std::vector<jagrec::EmbeddingBagConfig> tables;
extern const jagrec::Tensor<float> top, bottom;
}  // namespace state_dicts_page

namespace training_page {
struct Source {
  std::optional<Batch<jagrec::Cpu>> next();
};
Batch<jagrec::Cpu> pin_sizes(const Batch<jagrec::Cpu>& given);
void print_graph(const jagrec::Graph& graph);
void skip_to(jagrec::Index epoch, jagrec::Index batches);
extern const jagrec::DLRM<> dlrm;
extern const std::string folder;
extern jagrec::Optimizer<> optimizer;
extern Source source;
}  // namespace training_page

}  // namespace manual
