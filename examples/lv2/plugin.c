/* An LV2 plug-in around a model that was exported under the name `pedal`. See build.py. */
#include <lv2/core/lv2.h>
#include <stdlib.h>

#include "pedal.h"

#define MODEL_RATE 48000

enum { IN, OUT, DRIVE, LATENCY, PORTS }; /* as in manifest.ttl */

typedef struct {
  float *ports[PORTS];
  float drive;
  pedal_state model;
} Plugin;

static LV2_Handle instantiate(const LV2_Descriptor *descriptor, double rate, const char *bundle,
                              const LV2_Feature *const *features) {
  (void)descriptor, (void)bundle, (void)features;
  Plugin *plugin = rate == MODEL_RATE ? calloc(1, sizeof *plugin) : NULL;
  if (plugin) pedal_init(&plugin->model, &plugin->drive);
  return plugin;
}

static void connect_port(LV2_Handle handle, uint32_t port, void *data) {
  if (port < PORTS) ((Plugin *)handle)->ports[port] = data;
}

static void activate(LV2_Handle handle) { pedal_reset(&((Plugin *)handle)->model); }

static void run(LV2_Handle handle, uint32_t frames) {
  Plugin *plugin = handle;
  if (*plugin->ports[DRIVE] != plugin->drive) {
    plugin->drive = *plugin->ports[DRIVE];
    pedal_set(&plugin->model, &plugin->drive);
  }
  pedal_process(&plugin->model, plugin->ports[IN], frames, plugin->ports[OUT]);
  if (plugin->ports[LATENCY]) *plugin->ports[LATENCY] = PEDAL_LATENCY;
}

LV2_SYMBOL_EXPORT const LV2_Descriptor *lv2_descriptor(uint32_t index) {
  static const LV2_Descriptor descriptor = {
      .URI = "urn:tickwise:pedal", .instantiate = instantiate, .connect_port = connect_port,
      .activate = activate, .run = run, .cleanup = free};
  return index ? NULL : &descriptor;
}
