// The file that knows the model. serve.cc has only what it saves.

#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <string>

using Batch = jagrec::KeyedJaggedTensor<std::int64_t>;

namespace {

template <class B>
struct Scorer {
  jagrec::EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids) const { return bags(ids); }
};

}  // namespace

/// Saves a model at `path`, and returns its scores for `ids`.
jagrec::KeyedTensor<float> export_scorer(const std::string& path, const Batch& ids) {
  const Scorer<jagrec::Cpu> model{.bags{{.name = "user", .num_embeddings = 100, .embedding_dim = 4},
                                        {.name = "films", .num_embeddings = 900, .embedding_dim = 8}}};
  jagrec::save(jagrec::trace(model, ids), path);
  return model(ids);
}
