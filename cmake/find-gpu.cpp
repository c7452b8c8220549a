// Exits with 0 if a real driver sees a GPU, and otherwise prints why not.
#include <cstdio>

#include <holdfast/driver/device.hpp>

int main() try {
  std::printf("%s", holdfast::device_name(0).c_str());
  return 0;
} catch (const holdfast::error& failure) {
  std::printf("%s", failure.what());
  return 1;
}
