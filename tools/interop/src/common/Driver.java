import java.lang.reflect.Field;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;

/** Starts a real Spark on loopback, and gives it the role that the first argument names. */
final class Driver {
  static final String LOOPBACK = "127.0.0.1";

  private Driver() {}

  public static void main(String[] args) {
    try {
      run(args);
      System.exit(0);
    } catch (Throwable failure) {
      // Spark's threads would keep the JVM alive.
      failure.printStackTrace();
      System.exit(1);
    }
  }

  private static void run(String[] args) throws Exception {
    narrowWildcardToLoopback();
    JavaSparkContext context = new JavaSparkContext(configuration());
    Transport spark = new NioTransport();
    switch (args[0]) {
      case "server":
        System.out.println("listening on " + LOOPBACK + ":" + spark.port());
        Thread.currentThread().join();
        break;
      case "client":
        new Benchmark(spark, loopback(Integer.parseInt(System.getenv("PORT"))), args).run();
        break;
      case "check":
        new Checks(context, spark, new Blockwire(args[1])).run();
        break;
      default:
        throw new IllegalArgumentException("unknown role " + args[0]);
    }
  }

  static InetSocketAddress loopback(int port) {
    return new InetSocketAddress(LOOPBACK, port);
  }

  private static SparkConf configuration() {
    SparkConf conf = new SparkConf()
        .setMaster("local")
        .setAppName("interop")
        .set("spark.driver.host", LOOPBACK)
        .set("spark.ui.enabled", "false")
        .set("spark.shuffle.blockTransferService", "nio")
        // The cleaner would send its Akka messages to our node, which is registered as an executor.
        .set("spark.cleaner.referenceTracking", "false");
    String secret = System.getenv("BLOCKWIRE_SECRET");
    if (secret != null) {
      conf.set("spark.authenticate", "true").set("spark.authenticate.secret", secret);
    }
    return conf;
  }

  /** Spark listens on the wildcard address and has no setting for it, so change what that means. */
  private static void narrowWildcardToLoopback() throws ReflectiveOperationException {
    Field implementation = InetAddress.class.getDeclaredField("impl");
    implementation.setAccessible(true);
    Object addresses = implementation.get(null);
    Field wildcard = addresses.getClass().getDeclaredField("anyLocalAddress");
    wildcard.setAccessible(true);
    wildcard.set(addresses, InetAddress.getLoopbackAddress());
  }
}
