import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;

/** A running {@code blockwire shuffle-service}, set up from a properties file. */
final class Service implements AutoCloseable {
  private final String binary;
  private final Path root;
  private final Path properties;
  private Process process;
  private int port;
  private URI metrics;

  Service(String binary, Path root, List<String> settings) throws IOException {
    this.binary = binary;
    this.root = root;
    properties = Files.write(Files.createTempFile("spark", ".conf"), settings);
    start();
    Runtime.getRuntime().addShutdownHook(new Thread(this::close));
  }

  /** Starts it, on the port that it had before. */
  void start() throws IOException {
    process = new ProcessBuilder(binary, "shuffle-service", "--listen", "127.0.0.1:" + port,
        "--local-dir", root.toString(), "--properties-file", properties.toString(),
        "--metrics", "127.0.0.1:0").redirectError(ProcessBuilder.Redirect.INHERIT).start();
    BufferedReader lines = process.inputReader();
    port = Integer.parseInt(lines.readLine().replaceAll(".*:", ""));
    metrics = URI.create(lines.readLine().replace("metrics on ", "http://") + "/metrics");
  }

  int port() {
    return port;
  }

  long metric(String name) throws IOException {
    String start = "blockwire_shuffle_" + name + " ";
    try (InputStream page = metrics.toURL().openStream()) {
      return new String(page.readAllBytes(), StandardCharsets.UTF_8).lines()
          .filter(line -> line.startsWith(start))
          .mapToLong(line -> Long.parseLong(line.substring(start.length())))
          .findAny().orElseThrow();
    }
  }

  /** Ends it as {@code kill -9} does. */
  @Override
  public void close() {
    process.destroyForcibly().onExit().join();
  }
}
