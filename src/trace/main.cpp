// The command line of holdfast-trace.
#include <CLI/CLI.hpp>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <system_error>

#include "page.hpp"
#include "replay.hpp"
#include "trace.hpp"

namespace {

namespace fs = std::filesystem;
using namespace holdfast::trace;

std::string shown_name(const std::string& path) { return path == "-" ? "standard input" : path; }

recording load(const std::string& path) {
  std::ifstream file;
  if (path != "-") {
    file.open(path, std::ios::binary);
    if (!file) throw std::system_error(errno, std::generic_category(), "cannot open " + path);
  }
  try {
    recording trace = read(path == "-" ? std::cin : file);
    for (const std::string& note : trace.notes) std::cerr << "note: " << note << '\n';
    return trace;
  } catch (const parse_error& e) {
    throw std::runtime_error(shown_name(path) + ": " + e.what());
  }
}

void summarize(const recording& trace) {
  std::cout << trace.calls.size() << " calls, " << trace.blocks.size() << " allocations, "
            << trace.streams.size() << (trace.streams.size() == 1 ? " stream" : " streams")
            << ", peak live " << std::fixed << std::setprecision(1)
            << static_cast<double>(trace.peak_live_bytes) / (1 << 20) << " MiB ("
            << trace.peak_live_bytes << " bytes)\n";
}

void plot(const std::string& input, const std::string& output) {
  if (std::error_code missing;
      fs::equivalent(input == "-" ? "/dev/stdin" : input, output, missing)) {
    throw std::runtime_error("the page would overwrite the trace; give -o another name");
  }
  const recording trace = load(input);
  const std::string page = render_page(trace, fs::path(shown_name(input)).filename().string());
  std::ofstream file(output, std::ios::binary);
  if (!(file << page).flush()) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + output);
  }
  summarize(trace);
}

}  // namespace

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  CLI::App app("Draws and replays GPU allocation traces.", "holdfast-trace");
  app.set_version_flag("--version", HOLDFAST_TRACE_VERSION);
  app.require_subcommand(1);

  std::string input, output;
  const auto add_command = [&](const char* name, const char* description) {
    CLI::App* command = app.add_subcommand(name, description);
    command->add_option("FILE", input, "A holdfast, op,id,bytes or RMM trace; - for standard input")
        ->required();
    return command;
  };

  CLI::App* plot_command = add_command("plot", "Write a trace as one HTML page; needs no GPU");
  plot_command->add_option("-o,--output", output, "The page to write")->required();
  plot_command->callback([&] { plot(input, output); });

  replay_options options;
  bool succeeded = true;
  CLI::App* replay_command = add_command("replay", "Time a trace on several resources");
  replay_command->add_option("-r,--resources", options.resources, "Separated by commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(resource_names()))
      ->capture_default_str();
  replay_command->add_option("--device", options.device, "The GPU's number; 0 by default");
  replay_command->add_option("--limit", options.limit, "Each resource's limit, such as 8GiB")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::Range(std::size_t{1}, std::size_t{1} << 50));
  replay_command->add_option("--repeat", options.warm_passes, "Warm passes after the first")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
  replay_command->add_option("--progress", options.progress_seconds, "Seconds between reports")
      ->capture_default_str();
  replay_command->callback([&] {
    const recording trace = load(input);
    summarize(trace);
    succeeded = replay(trace, options);
  });

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& e) {
    return app.exit(e);
  } catch (const std::exception& e) {
    std::cerr << "holdfast-trace: " << e.what() << '\n';
    return 1;
  }
  return succeeded ? 0 : 1;
}
