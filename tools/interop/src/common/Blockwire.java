import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.ProcessBuilder.Redirect;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Our programs. They take the secret from the environment, as the driver does. */
final class Blockwire {
  private final String buildDirectory;

  Blockwire(String buildDirectory) {
    this.buildDirectory = buildDirectory;
  }

  /** Starts a node that lives as long as this JVM. */
  InetSocketAddress serve() throws IOException {
    Process node =
        command("blockwire", "serve", "--listen", Driver.LOOPBACK + ":0", "--memory", "512m")
            .start();
    Runtime.getRuntime().addShutdownHook(new Thread(node::destroy));
    String line =
        new BufferedReader(new InputStreamReader(node.getInputStream(), StandardCharsets.UTF_8))
            .readLine();
    if (line == null) {
      throw new IOException("blockwire serve did not start");
    }
    return Driver.loopback(Integer.parseInt(line.substring(line.lastIndexOf(':') + 1)));
  }

  /** Runs a command to its successful end, and returns its standard output. */
  byte[] run(String program, String... args) throws IOException, InterruptedException {
    Path output = Files.createTempFile("blockwire", null);
    int status = command(program, args).redirectOutput(output.toFile()).start().waitFor();
    byte[] bytes = Files.readAllBytes(output);
    if (status != 0) {
      throw new IOException(program + " " + String.join(" ", args) + " exited with " + status + "\n"
          + new String(bytes, StandardCharsets.UTF_8));
    }
    return bytes;
  }

  private ProcessBuilder command(String program, String... args) {
    List<String> words = new ArrayList<>(Arrays.asList(args));
    words.add(0, buildDirectory + "/" + program);
    return new ProcessBuilder(words).redirectError(Redirect.INHERIT);
  }
}
