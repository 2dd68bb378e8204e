// The file that knows the model. serve.cc has only what it saves.

#include "scorer.hpp"

namespace {

template <class B>
struct Scorer {
  jagrec::EmbeddingBagCollection<B> bags;
  JAGREC_FIELDS(bags)

  auto operator()(const Ids<B>& ids) const { return bags(ids); }
};

}  // namespace

jagrec::KeyedTensor<float> export_scorer(const std::string& path, const Ids<>& ids) {
  const Scorer<jagrec::Cpu> model{.bags{{.name = "user", .num_embeddings = 100, .embedding_dim = 4},
                                        {.name = "films", .num_embeddings = 900, .embedding_dim = 8}}};
  jagrec::save(jagrec::trace(model, ids), path);
  return model(ids);
}
