/** A program that repeats one piece of work, so that pieces per second measure its speed. */
interface Workload {
  /** Does the same work every time, in some milliseconds, and returns a checksum of the result. */
  long step() throws Exception;

  /** For a load: sends this many requests a second from now on. */
  default void pace(long requestsPerSecond) {
    throw new UnsupportedOperationException();
  }

  /** Counters that only grow, separated by spaces. */
  default String counters() {
    return "";
  }
}
