# The usual first remedy: keep the ends of the model out of low precision.
#
#   FP8SCOPE_CONFIG=default:examples/configs/protect_layers.yaml train_gpt --recipe mxfp4

head:
  layers: {exact_layer_names: [head]}
  DisableQuantizationLayer: {}

# The first block keeps its speed in the forward pass, and gets exact weight gradients.
first_block:
  layers: {layer_numbers: [0]}
  DisableQuantizationGEMM: {gemms: [wgrad]}
