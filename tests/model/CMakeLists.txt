holdfast_test(model footprint_test.cpp model_test.cpp older_blocks_test.cpp subject.cpp)
