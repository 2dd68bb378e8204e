#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/cpu/kernels.hpp"
#include "jagrec/interop/leaf_op.hpp"
#include "jagrec/nn/embedding_collection.hpp"
#include "jagrec/nn/feature_processed.hpp"
#include "jagrec/nn/input_modules.hpp"
#include "jagrec/nn/map_ids.hpp"
#include "jagrec/nn/pooled_embedding_arch.hpp"
#include "jagrec/nn/regroup.hpp"

namespace jagrec {

/// The modules that a host can rebuild from what it stored of a leaf, by name. It is a value: there is no registry.
template <Eager B = Cpu>
class LeafTable {
 public:
  /// Adds each of `Modules`, which are on backend `B`. Throws if another module has taken its name.
  template <LeafModule... Modules>
  LeafTable& add() {
    (add(Modules::leaf_name, &detail::LeafOpAccess::rebuild<Modules, B>), ...);
    return *this;
  }

  /// The op of the module that `metadata` describes, for arguments of this structure. `inputs` are as for
  /// `LeafOp::infer`, and decide the width of the ids. Its own weights are deferred, so `run` must be given them.
  /// Throws if the module is not in the table, or does not take such arguments.
  LeafOp<B> make_op(std::string_view metadata, const pytree::Spec& input_spec, const std::vector<TensorType>& inputs,
                    const B& backend = {}) const {
    const Attribute parsed = detail::with_table_storage(detail::parse_json(metadata), std::nullopt);
    const auto found = factories_.find(parsed["typename"].string());
    if (found == factories_.end()) {
      detail::fail("LeafTable", "unknown module \"", parsed["typename"], "\": add it to the table");
    }
    return found->second(parsed, input_spec, inputs, backend);
  }

 private:
  using Factory = LeafOp<B> (*)(const Attribute&, const pytree::Spec&, const std::vector<TensorType>&, const B&);

  void add(std::string_view name, Factory factory) {
    if (factories_.emplace(name, factory).first->second != factory) {
      detail::fail("LeafTable", "two modules are named \"", name, '"');
    }
  }

  std::map<std::string_view, Factory, std::less<>> factories_;
};

/// The library's sparse modules. Add your own, or for a quicker build add just those you need to an empty table.
template <Eager B = Cpu>
LeafTable<B> builtin_leaves() {
  LeafTable<B> leaves;
  leaves.template add<EmbeddingBagCollection<B>, PooledEmbeddingArch<B>, EmbeddingCollection<B>, KTRegroupAsDict<B>>();
  leaves.template add<PositionWeightedModule<B>, PositionWeightedModuleCollection<B>,
                      FeatureProcessedEmbeddingBagCollection<B>>();
  leaves.template add<HashIds<B>, TruncateBags<B>, FilterIds<B>, SelectKeys<B>, CrossFeatures<B>, MapIds<B>>();
  return leaves;
}

}  // namespace jagrec
