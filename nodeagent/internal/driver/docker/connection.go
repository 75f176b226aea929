package docker

import (
	"context"
	"time"

	"github.com/moby/moby/client"
)

// A client keeps the version of the API that it first agreed on, which an engine may refuse
// after an upgrade or a downgrade. So every ping agrees on one afresh, with a client of its own.

// connection is a client, and the version that it speaks. That is empty until the engine has answered a ping.
type connection struct {
	client  *client.Client
	version string
}

// engine returns the client for one call. A later call may need another.
func (d *Driver) engine() *client.Client { return d.connection.Load().client }

// ping reports whether the engine takes new connections, which one that is shutting
// down does not. If it speaks another version than before, so does the driver from now on.
func (d *Driver) ping(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	probe, err := client.New(client.FromEnv)
	if err != nil {
		return err
	}
	defer probe.Close() // This closes only idle connections, and leaves the client fit for use.
	if _, err := probe.Ping(ctx, client.PingOptions{NegotiateAPIVersion: true}); err != nil {
		return err
	}

	current, version := d.connection.Load(), probe.ClientVersion()
	if version == current.version {
		return nil
	}
	replaced := d.connection.CompareAndSwap(current, &connection{client: probe, version: version})
	if replaced && current.version != "" {
		d.config.Log.Info("the Docker engine has another API version", "version", version, "before", current.version)
	}
	current.client.Close()
	return nil
}

// isOutdated reports whether a client that the engine has refused speaks the wrong version.
// An engine that no longer answers may be changing, so that counts too.
func (d *Driver) isOutdated(ctx context.Context, refused *client.Client) bool {
	err := d.ping(ctx, pingTimeout)
	return err != nil || d.engine() != refused
}
