import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;

/**
 * Four workers answer one client on loopback as fast as it asks, and the client logs each answer. A
 * call of {@code answer} is shorter than its traps, so timing it changes the pace of all threads.
 */
public final class Echo {
  private static final int WORKERS = 4;

  private static volatile byte[] page;

  private Echo() {}

  public static void main(String[] args) throws IOException {
    SocketChannel[] sockets = new SocketChannel[WORKERS];
    try (ServerSocketChannel server = ServerSocketChannel.open()) {
      server.bind(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0));
      for (int i = 0; i < WORKERS; i++) {
        sockets[i] = SocketChannel.open(server.getLocalAddress());
        SocketChannel own = server.accept();
        Thread worker = new Thread(() -> serve(own), "worker-" + i);
        worker.setDaemon(true);
        worker.start();
      }
    }
    ByteBuffer buffer = ByteBuffer.allocateDirect(1);
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      askAll(sockets, buffer);
    }
    CallLog.clear();
    Driver.ready();
    while (Driver.running()) {
      askAll(sockets, buffer);
    }
    CallLog.save();
  }

  private static void askAll(SocketChannel[] sockets, ByteBuffer buffer) throws IOException {
    long start = System.nanoTime();
    for (SocketChannel socket : sockets) {
      buffer.clear();
      socket.write(buffer);
    }
    for (SocketChannel socket : sockets) {
      buffer.clear();
      socket.read(buffer);
      CallLog.add(0, start, 0);
    }
  }

  private static void serve(SocketChannel socket) {
    ByteBuffer buffer = ByteBuffer.allocateDirect(1);
    try {
      while (socket.read(buffer) > 0) {
        answer(socket, buffer);
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  static void answer(SocketChannel socket, ByteBuffer buffer) throws IOException {
    page = new byte[1000];
    buffer.flip();
    socket.write(buffer);
    buffer.clear();
  }
}
