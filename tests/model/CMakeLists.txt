holdfast_test(model model_test.cpp subject.cpp)
