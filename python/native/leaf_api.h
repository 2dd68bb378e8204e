// jagrec's sparse modules as opaque ops on the CPU, for any host that can call C and speak DLPack.
//
// A function that can fail returns NULL if it did not, and otherwise a message, which is valid until the thread's next
// call. It then leaves its results unwritten. Strings are UTF-8. Any number of threads may use an op at once.
#pragma once

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// A module, and the structure of its arguments. Its inputs are the slots of that structure, depth first, and then its
/// parameters: it holds no weights.
struct JagrecOp;

/// A tensor without its elements.
struct JagrecType {
  const char* dtype;  // "float32", "float64", "float16", "bfloat16", "int32", "int64" or "uint8". NULL: an empty slot.
  int32_t rank;
  int64_t sizes[4];  // -1 for one that is not known until the op runs.
};

/// What an op says of itself. It lives as long as the op.
struct JagrecOpInfo {
  const char* metadata;  // As jagrec writes it.
  const char* input_spec;
  const char* output_spec;
  size_t output_count;
  size_t parameter_count;
  const char* const* parameter_names;  // Their paths in the module's state_dict.
};

/// Makes the op of the module that `metadata` describes, for a tuple of arguments whose serialised spec is
/// `input_spec`. `inputs` are as for jagrec_op_infer, and fix the width of the ids.
const char* jagrec_op_create(const char* metadata, const char* input_spec, const struct JagrecType* inputs,
                             size_t input_count, struct JagrecOp** op);

/// The op's outputs may outlive it. NULL is ignored.
void jagrec_op_destroy(struct JagrecOp* op);

const char* jagrec_op_info(const struct JagrecOp* op, struct JagrecOpInfo* info);

/// Writes the types of the outputs, whose `dtype` strings are static. The parameters may be left out of `inputs`.
const char* jagrec_op_infer(const struct JagrecOp* op, const struct JagrecType* inputs, size_t input_count,
                            struct JagrecType* outputs, size_t output_count);

/// Runs the op on its inputs where they lie; an empty slot is NULL. It takes every input over, even if it fails, and
/// calls each deleter once: before it returns, or for an input that the module passes on, when that output goes. The
/// caller owns the outputs.
const char* jagrec_op_run(const struct JagrecOp* op, struct DLManagedTensorVersioned* const* inputs, size_t input_count,
                          struct DLManagedTensorVersioned** outputs, size_t output_count);

/// Calls a tensor's deleter, if there is a tensor and it has one.
void jagrec_tensor_release(struct DLManagedTensorVersioned* tensor);

#ifdef __cplusplus
}
#endif
