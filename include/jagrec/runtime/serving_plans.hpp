#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/runtime/executor.hpp"
#include "jagrec/runtime/users.hpp"

namespace jagrec::detail {

/// A plan for requests that share certain inputs. It takes more inputs than the ports', as SharedWork lists them.
struct SharedPlan {
  SharingPattern pattern{};
  Plan plan{};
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

/// One step of a plan, for a person.
struct StepSummary {
  /// Those that run as one are joined by " + ".
  std::string op{};
  TensorType output{};
  /// Whether it runs once for each user, and not for each candidate.
  bool runs_once = false;
  /// Of a linear layer: the path of its weight, how many of its inputs the step reads, and how many it has.
  std::string weight{};
  Index inputs_read = 0;
  Index inputs = 0;
};

/// The plans of a program that is compiled for serving. They share one packed copy of the dense weights. The plan for a
/// pattern of sharing is made when a request first has it. Any number of threads may use this at once.
class ServingPlans {
 public:
  JAGREC_INLINE ServingPlans(const Exported<Cpu>& model, bool fuses_elementwise);

  /// For a request that shares nothing.
  const Plan& plain() const { return plain_; }

  const InputTies& ties() const { return ties_; }

  /// Null if the plain one will do. If the plan may be dropped for another, `unkept` holds it too.
  JAGREC_INLINE const SharedPlan* choose(const Users& users, std::span<const PortTensors> given,
                                         std::shared_ptr<const SharedPlan>& unkept) const;

  /// Spares the first requests their usual delays: it makes the plans that `other` has needed, and brings the packed
  /// weights into the cache. `other` is of the same graph, with other weights.
  JAGREC_INLINE void warm_up_like(const ServingPlans& other) const;

  /// The steps for a request that shares the keys, and the tensors, with these names. Throws for any other name.
  JAGREC_INLINE std::vector<StepSummary> describe(const Keys& shared) const;

 private:
  /// Beyond so many, a pattern makes do with a plan that shares nearly as much, if there is one.
  static constexpr int most_exact_plans = 16;
  static constexpr int most_plans = 32;

  JAGREC_INLINE Exported<Cpu> rewrite_for(const SharingPattern& pattern) const;
  JAGREC_INLINE SharedPlan make(const SharingPattern& pattern) const;
  JAGREC_INLINE Plan plan_of(const Exported<Cpu>& model) const;
  JAGREC_INLINE const SharedPlan* find(const Users& users) const;

  Exported<Cpu> packed_;
  bool fuses_elementwise_;
  Plan plain_;
  InputTies ties_;
  // Plans are only added, so a request finds its own without a lock.
  mutable std::array<std::unique_ptr<const SharedPlan>, most_plans> plans_;
  mutable std::atomic<int> plan_count_{0};
  mutable std::mutex adding_;
  mutable std::shared_ptr<const SharedPlan> latest_;  // Once there is no more room. `adding_` guards it.
};

}  // namespace jagrec::detail
