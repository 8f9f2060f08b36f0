import java.io.IOException;
import java.util.List;
import java.util.Map;
import org.apache.spark.network.TransportContext;
import org.apache.spark.network.shuffle.ExternalBlockHandler;
import org.apache.spark.network.util.MapConfigProvider;
import org.apache.spark.network.util.TransportConf;

/** Spark's own service, on loopback. Its check of paths at each read is off, in its favour. */
final class SparkService {
  static final TransportConf CONF = new TransportConf("shuffle", new MapConfigProvider(Map.of(
      "spark.shuffle.io.mode", "EPOLL", "spark.shuffle.io.backLog", "4096",
      "spark.shuffle.service.verifyBlockPathsAtRead", "false")));

  private SparkService() {}

  public static void main(String[] arguments) throws Exception {
    System.out.println("listening on 127.0.0.1:" + start());
    Thread.currentThread().join();
  }

  /** Returns its port. */
  static int start() throws IOException {
    return new TransportContext(CONF, new ExternalBlockHandler(CONF, null), true)
        .createServer("127.0.0.1", 0, List.of()).getPort();
  }
}
