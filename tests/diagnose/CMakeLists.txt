fp8scope_test(test_rules.c)
fp8scope_test(test_search.c ${PROJECT_SOURCE_DIR}/viewer/bisect/search.c)
fp8scope_test(test_bisect.c)
