/* usage: serve_c MODEL
 * Runs any model file from C, on one sample of zeros and empty bags that it makes from the model's own list of inputs.
 */

#include <inttypes.h>
#include <jagrec/jagrec.h>
#include <stdio.h>
#include <stdlib.h>

static void check(jagrec_error* error) {
  if (error == NULL) return;
  /* A server would answer 400 for JAGREC_BAD_REQUEST, and 500 for the other kinds. */
  fprintf(stderr, "error of kind %d: %s\n", (int)jagrec_error_get_kind(error), jagrec_error_get_message(error));
  jagrec_error_free(error);
  exit(1);
}

/* Gives the array zeros, with `free_size` for each size that the model leaves free. */
static void fill_with_zeros(jagrec_array* array, int64_t free_size) {
  size_t count = 1;
  for (int axis = 0; axis < array->rank; ++axis) {
    if (array->sizes[axis] < 0) array->sizes[axis] = free_size;
    count *= (size_t)array->sizes[axis];
  }
  array->data = calloc(count + 1, sizeof(int64_t));
}

static jagrec_value empty_sample(const jagrec_port* port) {
  jagrec_value value = port->traced;
  const int is_jagged = value.kind == JAGREC_JAGGED_TENSOR || value.kind == JAGREC_KEYED_JAGGED_TENSOR;
  fill_with_zeros(&value.values, is_jagged ? 0 : 1);
  fill_with_zeros(&value.weights, 0);
  if (is_jagged) {
    value.lengths = (jagrec_array){.dtype = JAGREC_INT32, .rank = 1, .sizes = {-1}};
    fill_with_zeros(&value.lengths, value.kind == JAGREC_JAGGED_TENSOR ? 1 : value.key_count);
  }
  return value;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fputs("usage: serve_c MODEL\n", stderr);
    return 2;
  }
  jagrec_model* model;
  jagrec_workspace* workspace; /* One for each thread. */
  check(jagrec_model_load(argv[1], NULL, &model));
  check(jagrec_workspace_create(&workspace));

  int64_t input_count, output_count;
  const jagrec_port* ports = jagrec_model_inputs(model, &input_count);
  jagrec_model_outputs(model, &output_count);
  jagrec_value* inputs = calloc((size_t)input_count + 1, sizeof(jagrec_value));
  for (int64_t i = 0; i < input_count; ++i) inputs[i] = empty_sample(&ports[i]);

  const jagrec_value* outputs;
  check(jagrec_model_run(model, workspace, inputs, input_count, &outputs));
  for (int64_t i = 0; i < output_count; ++i) {
    const jagrec_array* values = &outputs[i].values;
    int64_t count = 1;
    for (int axis = 0; axis < values->rank; ++axis) count *= values->sizes[axis];
    printf("%s: %" PRId64 " elements", outputs[i].name, count);
    if (values->dtype == JAGREC_FLOAT32 && count > 0) printf(", of which the first is %g", *(const float*)values->data);
    printf("\n");
  }

  for (int64_t i = 0; i < input_count; ++i) {
    free((void*)inputs[i].values.data);
    free((void*)inputs[i].weights.data);
    free((void*)inputs[i].lengths.data);
  }
  free(inputs);
  jagrec_workspace_free(workspace);
  jagrec_model_free(model);
  return 0;
}
