# Delayed scaling that clips: give it headroom, and let the worst tensors skip the delay.
#
#   fp8scope check examples/configs/tune_delayed_scaling.yaml --recipe delayed --layers head

# With no `layers`, a section is for all of them. With no `recipe`, the options edit the run's.
headroom:
  SetRecipe: {margin: 1, history: 64, seeded: true}

# A later section wins. This one lasts while the gradients settle.
warm_up:
  layers: {layer_name_regex_pattern: 'head|\.fc2$'}
  PerTensorScaling: {tensors: [grad_output], end_step: 99}

clipping:
  LogFp8TensorStats: {stats: [overflows%, scale_inv_max]}
