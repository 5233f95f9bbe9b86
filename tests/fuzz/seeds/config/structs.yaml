a: &a
  enabled: True
  layers: {layer_numbers: [1, 3-5], layer_types: [fc1]}
  transformer_engine:
    DisableFP8GEMM: {gemms: [wgrad], start_end_list: [[1, 2], [5, -1]]}
    PerTensorScaling: {gemms: fprop, freq: 2, end_step: 1_000}
    FakeQuant:
      gemms_struct:
        - gemm: dgrad
          tensors_struct:
            - {tensor: weight, quant_format: FP8E4M3}
b:
  <<: [*a]
  layers: {exact_layer_names: [head]}
