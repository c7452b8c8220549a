holdfast_test(stalls calls_test.cpp hangs_test.cpp obstacle.cpp worker.cpp)
