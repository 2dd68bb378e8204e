#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/dist/planner.hpp"
#include "jagrec/dist/shard_pass.hpp"

namespace jagrec {
namespace detail {

/// A block of a table, with the values that the whole would have had there. Of a deferred table, only this is made.
template <Eager B>
AnyTensor<B> make_shard(const EmbeddingBagConfig& table, const AnyTensor<B>& weight, const Shard& shard,
                        const B& backend) {
  const TensorType type = storage_type(table.data_type, shard.rows, shard.columns);
  if (type == weight.type()) return materialize_tensor(weight, backend);
  AnyTensor<B> block;
  if (weight.is_deferred() && shard.rows > 0) {
    const Initializer part = initializer_of(weight).block(shard.first_row, shard.first_column, shard.columns);
    block = materialize_tensor(deferred_tensor<B>(type, part), backend);
  } else {
    block = AnyTensor<B>::empty(type, weight.is_deferred() ? backend : weight.backend());
    const Index element = size_of(type.dtype);
    const Index pitch = weight.size(1) * element;
    const Index first = shard.first_row * pitch + shard.first_column * element;
    block.backend().copy_rows(ref_of(block).address, ref_of(weight).template data<const std::byte>() + first,
                              shard.rows, type.shape[1] * element, pitch);
  }
  state_of(block).parameter.frozen = weight.is_frozen();
  return block;
}

/// Collective. Throws on every rank unless all have the same hash.
inline void expect_agreement(const Communicator& communicator, std::size_t hash, std::string_view what) {
  const std::vector<std::size_t> hashes = communicator.all_gather(hash);
  const auto other = std::ranges::find_if(hashes, [&](std::size_t each) { return each != hashes.front(); });
  if (other == hashes.end()) return;
  fail("Sharding", "expected ", what, " on every rank, got ranks 0 and ", other - hashes.begin(), ", which differ");
}

/// Of all that decides a rank's collective calls. The order of a batch's keys does not.
inline std::size_t hash_structure(const Graph& graph) {
  std::size_t hash = Keys(graph.parameter_paths()).hash();
  for (const Node& node : graph.nodes()) {
    hash = combine_hashes(hash, std::hash<std::string>{}(text(node.op, describe_values(node.operands))));
  }
  return hash;
}

struct ShardingAccess;

}  // namespace detail

/// One rank's share of a model's weights: its shards of the tables, and a copy of all else. Copies share them.
///
///     const auto model = make_model();   // with deferred tables, so that no rank allocates a whole one
///     const Sharding sharding(model, world, {.memory_per_rank = 16LL << 30});
///     TrainPipeline pipeline(Loss{model}, Adagrad{}, {.sharding = sharding});
///
/// The model's source knows nothing of it. It stands for the model's weights in every trace that has them, under any
/// path. Tables that the model has allocated are copied from, and are not trained if they are split. A
/// `load_state_dict` into the model writes this rank's shards, and leaves a deferred table deferred.
template <Eager B = Cpu>
class Sharding {
 public:
  /// Collective. Plans as `plan_sharding` does, and makes this rank's deferred weights on `backend`. Throws unless the
  /// ranks have the same plan, and the same values in the weights that each has a copy of.
  template <class Model>
  Sharding(const Model& model, const Communicator& communicator, const PlannerOptions& options = {},
           const B& backend = {}) {
    const auto parts = std::make_shared<Parts>(communicator);
    parts_ = parts;
    detail::or_abort(communicator, [&] {
      parts->plan = plan_sharding(model, communicator.size(), options);
      parts->distribute(state_dict(model), backend);
    });
  }

  const ShardingPlan& plan() const { return parts_->plan; }
  const Communicator& communicator() const { return parts_->communicator; }

  /// Collective. This rank's part of a trace of the model, on this rank's weights. Each rank runs it on a batch of its
  /// own, with a `Workspace(communicator())`, and gets the results for its own samples. A `sum` or a `mean` of what
  /// depends on the batch is one over all ranks. Throws if anything but a lookup reads a table that is split.
  Exported<B> apply(const Exported<B>& model) const {
    return detail::or_abort(communicator(), [&] { return parts_->apply(*parts_, model, communicator()); });
  }

 private:
  friend detail::ShardingAccess;

  struct Parts {
    // A pipeline calls these through pointers, so that a program with no Sharding compiles none of their ops.
    explicit Parts(Communicator ranks)
        : communicator(std::move(ranks)), apply(&apply_to), add_rules([](GradientRules<B>& rules) {
            rules.template add<detail::ShuffleRows, detail::ExchangePooled, detail::CombineColumns,
                               detail::ReduceOverRanks, detail::CommonLoss>();
          }) {}

    void distribute(const Dict<AnyTensor<B>>& tensors, const B& backend) {
      std::map<std::string, const TablePlacement*> placements;
      std::size_t plan_hash = 0;
      for (const TablePlacement& placement : plan.tables) {
        placements[placement.path] = &placement;
        plan_hash = detail::combine_hashes(plan_hash, detail::to_attribute(placement.shards).hash());
      }
      detail::expect_agreement(communicator, plan_hash, "the same tables and planner options");

      std::size_t copies_hash = 0;
      for (const auto& [path, tensor] : tensors) {
        const std::string identity = detail::identity_of(tensor);
        if (identity.empty()) continue;
        if (weights.contains(identity)) {
          let_loads_reach_block(tensor);
          continue;
        }
        const TablePlacement* const placement = placements[path];
        detail::LocalWeight<B>& local = weights[identity];
        if (placement != nullptr && placement->type != ShardingType::replicated && communicator.size() > 1) {
          local = {detail::make_shard(placement->table, tensor, placement->shard_of(communicator.rank()), backend),
                   placement};
        } else {
          local = {detail::materialize_tensor(tensor, backend)};
          if (communicator.size() > 1 && !detail::is_counter(path))
            copies_hash = detail::combine_hashes(copies_hash, hash_elements(local.tensor));
        }
        originals.push_back(tensor);
        let_loads_reach_block(tensor);
      }
      detail::expect_agreement(communicator, copies_hash, "the same seed or weights");
    }

    /// A load writes the model's tensor, which is not where this rank keeps a shard, or what was deferred.
    void let_loads_reach_block(const AnyTensor<B>& tensor) {
      const std::string identity = detail::identity_of(tensor);
      const auto& [held, placement] = weights.at(identity);
      const std::shared_ptr<detail::WeightInfo>& info = detail::state_of(tensor).parameter.info;
      if (!info || detail::identity_of(held) == identity) return;
      std::shared_ptr<const detail::HeldBlock>& block = blocks[{info, identity}];
      if (block) return;
      const Shard shard = placement != nullptr ? placement->shard_of(communicator.rank()) : Shard{};
      block = std::make_shared<const detail::HeldBlock>(
          detail::HeldBlock{identity, shard.first_row, shard.first_column, held});
      info->add_block(block);
    }

    static std::size_t hash_elements(const AnyTensor<B>& tensor) {
      const AnyTensor<Cpu> on_host = detail::transfer(tensor, Cpu{}).contiguous();
      return std::hash<std::string_view>{}(
          {detail::ref_of(on_host).data<const char>(), static_cast<std::size_t>(tensor.type().bytes())});
    }

    detail::LocalWeight<B> local(const AnyTensor<B>& tensor) const {
      const auto found = weights.find(detail::identity_of(tensor));
      return found != weights.end() ? found->second : detail::LocalWeight<B>{tensor};
    }

    static Exported<B> apply_to(const Parts& parts, const Exported<B>& model, const Communicator& channel) {
      detail::expect_agreement(channel, detail::hash_structure(model.graph()),
                               "one model, and batches of one structure,");
      std::vector<detail::LocalWeight<B>> locals;
      for (const AnyTensor<B>& parameter : model.parameters().values()) locals.push_back(parts.local(parameter));
      return detail::ShardPass<B>(model, locals, channel).run();
    }

    Communicator communicator;
    Exported<B> (*apply)(const Parts&, const Exported<B>&, const Communicator&);
    void (*add_rules)(GradientRules<B>&);
    ShardingPlan plan;
    std::map<std::string, detail::LocalWeight<B>> weights;  // By the identity of the model's tensor.
    std::vector<AnyTensor<B>> originals;                    // So that no other tensor takes that identity.
    std::map<std::pair<std::shared_ptr<detail::WeightInfo>, std::string>, std::shared_ptr<const detail::HeldBlock>>
        blocks;
  };

  std::shared_ptr<const Parts> parts_;
};

template <class Model>
Sharding(const Model&, const Communicator&, const PlannerOptions& = {}) -> Sharding<detail::BackendOf<Model>>;

namespace detail {

struct ShardingAccess {
  /// What this rank holds of one of the model's tensors. Any other tensor stands for itself.
  template <Eager B>
  static LocalWeight<B> local(const Sharding<B>& sharding, const AnyTensor<B>& tensor) {
    return sharding.parts_->local(tensor);
  }

  /// `apply`, on a duplicate of the communicator.
  template <Eager B>
  static Exported<B> apply(const Sharding<B>& sharding, const Exported<B>& model, const Communicator& channel) {
    return sharding.parts_->apply(*sharding.parts_, model, channel);
  }

  template <Eager B>
  static void add_rules(const Sharding<B>& sharding, GradientRules<B>& rules) {
    sharding.parts_->add_rules(rules);
  }
};

}  // namespace detail
}  // namespace jagrec
