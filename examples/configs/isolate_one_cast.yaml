# Would FP4 weights alone hurt this model? FakeQuant rounds them, and nothing else.
#
#   FP8SCOPE_CONFIG=examples/configs/isolate_one_cast.yaml train_gpt --recipe fp32

mlp_weights:
  layers: {layer_types: [fc1, fc2]}
  FakeQuant: {tensors: [weight], quant_format: NVFP4}
  LogFp8TensorStats: {tensors: [weight], stats: [sqnr_db, underflows%], freq: 10}
