/* jagrec for servers in C, Go, Rust, Java and the like: load a model file, and run it on the CPU. Link jagrec::c in
 * CMake, or @jagrec//:c in Bazel. See docs/c-api.md.
 *
 * Build against the header of the library that you link: the structs may gain fields at their ends in a later release.
 * Zero each one before you fill it in. */
#ifndef JAGREC_JAGREC_H
#define JAGREC_JAGREC_H

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C. */

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* A function that can fail returns null, or an error for the caller to free. */
typedef struct jagrec_error jagrec_error;

typedef enum jagrec_error_kind {
  JAGREC_BAD_REQUEST = 0,
  JAGREC_BAD_FILE = 1,
  JAGREC_DEVICE = 2,
  JAGREC_OUT_OF_MEMORY = 3,
  JAGREC_INTERNAL = 4 /* Anything else, such as a thread that could not start. */
} jagrec_error_kind;

/* Null, which is no error, gives JAGREC_INTERNAL. */
jagrec_error_kind jagrec_error_get_kind(const jagrec_error* error);

/* It lives as long as the error. Null gives "". */
const char* jagrec_error_get_message(const jagrec_error* error);

/* Each function that frees does nothing with null. */
void jagrec_error_free(jagrec_error* error);

enum jagrec_dtype {
  JAGREC_NONE = 0, /* Of an array that is left out. */
  JAGREC_FLOAT32 = 1,
  JAGREC_FLOAT64 = 2,
  JAGREC_FLOAT16 = 3,
  JAGREC_BFLOAT16 = 4,
  JAGREC_INT32 = 5,
  JAGREC_INT64 = 6,
  JAGREC_UINT8 = 7,
  JAGREC_INT8 = 8,
  JAGREC_BOOL = 9 /* A byte each. */
};

enum { JAGREC_MAX_RANK = 8 };

/* Contiguous elements in row-major order, aligned to their size. */
typedef struct jagrec_array {
  int32_t dtype; /* A jagrec_dtype. */
  int32_t rank;
  int64_t sizes[JAGREC_MAX_RANK];
  const void* data;
} jagrec_array;

enum jagrec_value_kind {
  JAGREC_TENSOR = 0,
  JAGREC_JAGGED_TENSOR = 1,
  JAGREC_KEYED_JAGGED_TENSOR = 2,
  JAGREC_KEYED_TENSOR = 3
};

/* An input or an output. A tensor has only its name and its values. */
typedef struct jagrec_value {
  const char* name;
  int32_t kind; /* A jagrec_value_kind. */
  jagrec_array values;

  /* Of the jagged kinds. An input has either offsets or lengths, of int32 or int64. An output has offsets, of int64. */
  jagrec_array weights;
  jagrec_array offsets;
  jagrec_array lengths;
  /* Of a variable batch, as in TorchRec: matrices with a row for each key. */
  jagrec_array stride_per_key_per_rank;
  jagrec_array inverse_indices;

  /* Of the keyed kinds. */
  int64_t key_count;
  const char* const* keys;
  /* Of a KeyedTensor: each key's width, and whether the keys divide its rows, and not its columns. */
  const int64_t* widths;
  int32_t keys_divide_rows;
} jagrec_value;

/* What a model takes or gives. */
typedef struct jagrec_port {
  /* As it was traced. Its arrays are only the values and any weights, without data and with -1 for a size that is free.
   */
  jagrec_value traced;
  /* For each key of an input, whether a request must have it. */
  const uint8_t* key_is_required;
  /* Whether a request may leave this input out. */
  int32_t is_optional;
} jagrec_port;

/* A loaded and compiled model. Any number of threads may run it at once, each with a workspace of its own. */
typedef struct jagrec_model jagrec_model;

typedef struct jagrec_load_options {
  /* Threads that share each op of a run, the caller included. 0 means 1. */
  int32_t threads;
  /* Maps the weights, and does not read them into memory. The file must then not be overwritten in place. */
  int32_t map_weights;
  /* Does not check the weights against their checksums. */
  int32_t skip_verification;
} jagrec_load_options;

/* `options` may be null. On failure `*model` is null. */
jagrec_error* jagrec_model_load(const char* path, const jagrec_load_options* options, jagrec_model** model);

void jagrec_model_free(jagrec_model* model);

/* Each returns `*count` ports, which live as long as the model. A null model has none. */
const jagrec_port* jagrec_model_inputs(const jagrec_model* model, int64_t* count);
const jagrec_port* jagrec_model_outputs(const jagrec_model* model, int64_t* count);

/* The memory that runs reuse, and that holds their outputs. One thread uses it at a time, with any model. */
typedef struct jagrec_workspace jagrec_workspace;

jagrec_error* jagrec_workspace_create(jagrec_workspace** workspace);
void jagrec_workspace_free(jagrec_workspace* workspace);

/* Runs the model on inputs that are matched by name, in any order. Their memory is only read, and is not used after the
 * call.
 * `*outputs` gets a value for each of the model's outputs, in order, or on failure null. They are valid until the
 * workspace's next run or its end, so copy one before you pass it to a run in the same workspace. Until then the
 * workspace keeps the model's memory. */
jagrec_error* jagrec_model_run(const jagrec_model* model, jagrec_workspace* workspace, const jagrec_value* inputs,
                               int64_t input_count, const jagrec_value** outputs);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#endif
