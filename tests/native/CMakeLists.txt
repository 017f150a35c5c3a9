add_executable(compare_kernels compare_kernels.cpp)
target_link_libraries(compare_kernels PRIVATE kernels)

add_executable(stress_pool stress_pool.cpp)
target_link_libraries(stress_pool PRIVATE pool)
