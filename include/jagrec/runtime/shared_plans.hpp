#pragma once

#include <any>
#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/runtime/executor.hpp"
#include "jagrec/runtime/users.hpp"

namespace jagrec::detail {

/// A plan for requests that share certain inputs. It takes more inputs than the ports', as SharedWork lists them.
struct SharedPlan {
  SharingPattern pattern{};
  Plan plan{};
  /// Those of its graph, unless they are the model's own. That graph numbers its parameters as the model does.
  std::optional<std::vector<ValueId>> graph_outputs{};
  /// What its planner needs to read those.
  std::any output_layout{};
  /// If not, such requests run the plain plan.
  bool is_usable = true;
  ValueId user_of_sample = no_value;
  ValueId sample_of_user = no_value;
  /// For each port, no_value unless it is a shared tensor.
  std::vector<ValueId> row_of_user{};
};

/// Binds the inputs that are not the ports'.
JAGREC_INLINE void bind_users(Executor& executor, const SharedPlan& shared, const Users& users);

/// Gives the inputs that have hints the sizes that they would have if nothing were shared.
JAGREC_INLINE void expand_hinted_sizes(std::span<TensorRef> inputs, std::span<const SizeHint> hints,
                                       const SharedPlan& shared, std::span<const PortTensors> given, Index samples);

/// The model with what follows from the shared inputs computed once, in ops that have gradients.
JAGREC_INLINE Exported<Cpu> share_for_training(const Exported<Cpu>& model, const std::vector<SharedInput>& shared);

/// A model's plans for batches whose samples share some inputs. The plan for a pattern of sharing is made when a batch
/// first has it. Any number of threads may use this at once.
class SharedPlans {
 public:
  /// Gives the `plan` of what SharedWork makes of the model, and the three fields after that.
  using Planner = std::function<SharedPlan(const std::vector<SharedInput>& shared)>;

  JAGREC_INLINE SharedPlans(const Exported<Cpu>& model, const Plan& plain, Planner planner);

  const InputTies& ties() const { return ties_; }

  /// Null if the plain one will do. If the plan may be dropped for another, `unkept` holds it too.
  JAGREC_INLINE const SharedPlan* choose(const Users& users, std::span<const PortTensors> given,
                                         std::shared_ptr<const SharedPlan>& unkept) const;

  /// Makes the plans that `other` has needed. It is of the same graph.
  JAGREC_INLINE void make_like(const SharedPlans& other) const;

  /// An empty pattern shares nothing.
  JAGREC_INLINE std::vector<SharedInput> inputs_of(const SharingPattern& pattern) const;

 private:
  /// Beyond so many, a pattern makes do with a plan that shares nearly as much, if there is one.
  static constexpr int most_exact_plans = 16;
  static constexpr int most_plans = 32;

  JAGREC_INLINE SharedPlan make(const SharingPattern& pattern) const;
  JAGREC_INLINE const SharedPlan* find(const Users& users) const;

  Ports inputs_;
  std::vector<PortLeaves> plain_leaves_;
  std::vector<Index> first_hint_with_name_;
  Planner planner_;
  InputTies ties_;
  // Plans are only added, so a request finds its own without a lock.
  mutable std::array<std::unique_ptr<const SharedPlan>, most_plans> plans_;
  mutable std::atomic<int> plan_count_{0};
  mutable std::mutex adding_;
  mutable std::shared_ptr<const SharedPlan> latest_;  // Once there is no more room. `adding_` guards it.
};

}  // namespace jagrec::detail
