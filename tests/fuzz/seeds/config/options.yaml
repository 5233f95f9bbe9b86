a:
  layers: {layer_name_regex_pattern: '.*(fc\d|head)$'}
  SetRecipe: {recipe: delayed, history: 16, algorithm: max, seeded: yes}
  OverrideDtype: {tensors: [input, output], dtype: e5m2, epsilon: 1e-3, rounding: stochastic}
b:
  LogTensorStats: {stats: [std, max_blockwise_dynamic_range: {block_size: 16, dims: 2}]}
  LogFp8TensorStats: {stats: [mxfp8_mse_columnwise]}
