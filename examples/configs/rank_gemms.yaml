# Before training in low precision at all: how would each GEMM fare under each recipe?
#
#   FP8SCOPE_CONFIG=examples/configs/rank_gemms.yaml train_gpt --recipe bf16
#   fp8scope top fp8scope.db --stat nvfp4_gemm_sqnr_db

what_if:
  LogGemmError:
    stats: [current_gemm_sqnr_db, mxfp8_gemm_sqnr_db, nvfp4_gemm_sqnr_db]
    freq: 20 # each name costs one more GEMM
