import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.Collection;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.spark.storage.StorageLevel;
import scala.concurrent.ExecutionContext;
import scala.concurrent.ExecutionContext$;
import scala.concurrent.Future;
import scala.runtime.AbstractFunction1;
import scala.util.Failure;
import scala.util.Try;

/** The calls that Spark 1.2 moved. Each side of that release has its own NioTransport. */
interface Transport {
  ExecutionContext SAME_THREAD = ExecutionContext$.MODULE$.fromExecutor(Runnable::run);

  /** Where this Spark serves blocks. */
  int port();

  CompletableFuture<?> put(InetSocketAddress to, Map<String, byte[]> blocks, StorageLevel level);

  /** Asks for all the names in one message. */
  CompletableFuture<Map<String, ByteBuffer>> get(InetSocketAddress from, Collection<String> names);

  /** Tells Spark's master of an executor at this address, which makes it a place for replicas. */
  void register(InetSocketAddress executor);

  static <T> CompletableFuture<T> toJava(Future<T> future) {
    CompletableFuture<T> result = new CompletableFuture<>();
    future.onComplete(new AbstractFunction1<Try<T>, Boolean>() {
      @Override
      public Boolean apply(Try<T> outcome) {
        return outcome.isSuccess()
            ? result.complete(outcome.get())
            : result.completeExceptionally(((Failure<T>) outcome).exception());
      }
    }, SAME_THREAD);
    return result;
  }
}
