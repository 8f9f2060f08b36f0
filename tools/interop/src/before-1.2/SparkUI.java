package org.apache.spark.ui;

import org.apache.spark.SparkContext;

/** Hides Spark 1.0's web UI, which has no off switch and listens on every interface. */
public final class SparkUI {
  public SparkUI(SparkContext context) {}

  public void bind() {}

  public void stop() {}
}
