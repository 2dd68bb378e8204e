#pragma once

#include <string>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/runtime/shared_plans.hpp"

namespace jagrec::detail {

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

/// The plans of a program that is compiled for serving. They share one packed copy of the dense weights. Any number of
/// threads may use this at once.
class ServingPlans {
 public:
  JAGREC_INLINE ServingPlans(const Exported<Cpu>& model, bool fuses_elementwise);

  /// For a request that shares nothing.
  const Plan& plain() const { return plain_; }

  const SharedPlans& shared() const { return shared_; }

  /// Spares the first requests their usual delays: it makes the plans that `other` has needed, and brings the packed
  /// weights into the cache. `other` is of the same graph, with other weights.
  JAGREC_INLINE void warm_up_like(const ServingPlans& other) const;

  /// The steps for a request that shares the keys, and the tensors, with these names. Throws for any other name.
  JAGREC_INLINE std::vector<StepSummary> describe(const Keys& shared) const;

 private:
  JAGREC_INLINE Exported<Cpu> rewrite_for(const std::vector<SharedInput>& shared) const;
  JAGREC_INLINE Plan plan_of(const Exported<Cpu>& model) const;

  Exported<Cpu> packed_;
  bool fuses_elementwise_;
  Plan plain_;
  SharedPlans shared_;
};

}  // namespace jagrec::detail
