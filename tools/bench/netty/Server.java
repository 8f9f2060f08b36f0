import java.io.File;
import java.nio.ByteBuffer;
import java.util.List;
import org.apache.spark.network.TransportContext;
import org.apache.spark.network.buffer.FileSegmentManagedBuffer;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.network.client.RpcResponseCallback;
import org.apache.spark.network.client.StreamCallbackWithID;
import org.apache.spark.network.client.TransportClient;
import org.apache.spark.network.server.RpcHandler;
import org.apache.spark.network.server.StreamManager;

/** Spark's transport over an array of blocks, with no block manager behind it. */
final class Server extends RpcHandler {
  private static final ByteBuffer EMPTY = ByteBuffer.allocateDirect(0);

  private final Workload work;
  private final ByteBuffer[] store;
  private final StreamManager streams;

  Server(Workload work) {
    this.work = work;
    File file = work.op.equals("getdisk") ? new File(System.getenv("DATA")) : null;
    store = file != null || work.op.equals("put") ? new ByteBuffer[work.blocks] : work.workingSet();
    ByteBuffer small = work.block(Workload.SMALL);
    streams =
        new StreamManager() {
          @Override
          public ManagedBuffer getChunk(long stream, int id) {
            return file != null
                ? new FileSegmentManagedBuffer(work.conf, file, (long) id * work.size, work.size)
                : new NioManagedBuffer((id == Workload.SMALL ? small : store[id]).duplicate());
          }

          @Override
          public ManagedBuffer openStream(String id) {
            return getChunk(0, Integer.parseInt(id));
          }
        };
  }

  void run() throws InterruptedException {
    var server = new TransportContext(work.conf, this).createServer("127.0.0.1", 0, List.of());
    System.out.println("listening on 127.0.0.1:" + server.getPort());
    Thread.currentThread().join();
  }

  @Override
  public StreamManager getStreamManager() {
    return streams;
  }

  /** A small put. The block's leading stamp doubles as its name. */
  @Override
  public void receive(TransportClient client, ByteBuffer block, RpcResponseCallback callback) {
    keep((int) Workload.stamp(block, 0), work.take().put(block));
    callback.onSuccess(EMPTY.duplicate());
  }

  @Override
  public StreamCallbackWithID receiveStream(
      TransportClient client, ByteBuffer name, RpcResponseCallback callback) {
    int id = (int) Workload.stamp(name, 0);
    ByteBuffer into = work.take();
    return new StreamCallbackWithID() {
      @Override
      public String getID() {
        return "put";
      }

      @Override
      public void onData(String stream, ByteBuffer data) {
        into.put(data);
      }

      @Override
      public void onComplete(String stream) {
        keep(id, into);
      }

      @Override
      public void onFailure(String stream, Throwable failure) {
        Workload.die(failure);
      }
    };
  }

  private void keep(int id, ByteBuffer block) {
    if (store[id] != null) {
      work.pool.push(store[id]);
    }
    store[id] = block.flip();
  }
}
