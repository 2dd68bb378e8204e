#include <cstdint>
#include <iostream>
#include <jagrec/jagrec.hpp>

template <class B>
using Ids = jagrec::KeyedJaggedTensor<std::int64_t, B>;

template <class B>  // The backend: Cpu to run, and Traced<Cpu> while jagrec records the graph.
struct Scorer {
  jagrec::EmbeddingBagCollection<B> bags;
  jagrec::Linear<B> head;
  JAGREC_FIELDS(bags, head)

  auto operator()(const Ids<B>& ids) const { return jagrec::sigmoid(head(bags(ids).values())); }
};

int main() {
  const Scorer<jagrec::Cpu> model{
      .bags{{.name = "user", .num_embeddings = 100, .embedding_dim = 16},
            {.name = "films", .num_embeddings = 900, .embedding_dim = 32, .pooling = jagrec::Pooling::mean}},
      .head{48, 1}};

  // Two samples: user 7 saw films 3 and 9, and user 42 saw none.
  const auto ids = Ids<jagrec::Cpu>::from_lengths({"user", "films"}, {7, 42, 3, 9}, {1, 1, 2, 0});
  std::cout << model(ids) << '\n';

  jagrec::save(jagrec::trace(model, ids), "scorer.safetensors");

  // A server needs only the file. It takes any batch size, with the keys in any order.
  const auto program = jagrec::compile(jagrec::load("scorer.safetensors"));
  std::cout << program.graph() << '\n' << program.run<jagrec::Tensor<float>>(ids) << '\n';
}
