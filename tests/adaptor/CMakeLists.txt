holdfast_test(adaptor adaptor_test.cpp)
