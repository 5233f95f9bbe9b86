s: {LogFp8TensorStats: {stats: [mxfp8_no_such_statistic]}}
