// The compiled library's graphs, model files and programs.

#include "jagrec/core/dim.ipp"
#include "jagrec/deploy/follow.hpp"
#include "jagrec/deploy/reference.hpp"
#include "jagrec/graph/op_table.ipp"
#include "jagrec/graph/recording.ipp"
#include "jagrec/io/json.ipp"
#include "jagrec/io/model_file.hpp"
#include "jagrec/ops/elementwise_op.ipp"
#include "jagrec/runtime/compile.hpp"
#include "jagrec/runtime/executor.ipp"
#include "jagrec/runtime/executor_tiles.ipp"
#include "jagrec/runtime/live_program.ipp"
#include "jagrec/runtime/plan.ipp"
#include "jagrec/runtime/ports.ipp"
#include "jagrec/runtime/serving_plans.ipp"
#include "jagrec/runtime/shared_plans.ipp"
#include "jagrec/runtime/users.ipp"

namespace jagrec {

template OpTable<Cpu> builtin_ops<Cpu>();
template Exported<Cpu> load(const std::filesystem::path&, const LoadOptions<Cpu>&);
template void save(const Exported<Cpu>&, const std::filesystem::path&);
template class Program<Cpu>;
template class LiveModel<Cpu>;
template Program<Cpu> compile(const Exported<Cpu>&, const CompileOptions&);
template double no_adl::verify(const Program<Cpu>&, const std::filesystem::path&, const VerifyOptions&);

namespace detail {

template std::vector<AnyTensor<Cpu>> call_eagerly(const OpInterface&, const void*, const Cpu&, const OperandList<Cpu>&);
template void check_batch<Cpu>(std::string_view, const std::array<const AnyTensor<Cpu>*, JaggedSlot::count>&, Index);

}  // namespace detail
}  // namespace jagrec
