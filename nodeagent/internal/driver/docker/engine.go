package docker

import (
	"context"
	"errors"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
)

// This file holds the calls to the engine that several parts make, and the reading of its errors.

// callTimeout bounds a call that is safe to repeat.
const callTimeout = time.Minute

// retry repeats a call until it works, what it is about is gone, or ctx ends.
func retry(ctx context.Context, call func(context.Context) error) error {
	delay := 10 * time.Millisecond
	for {
		callCtx, cancel := context.WithTimeout(ctx, callTimeout)
		err := call(callCtx)
		cancel()
		if err == nil || isGone(err) {
			return err
		}
		if !loop.Sleep(ctx, delay) {
			return ctx.Err()
		}
		delay = min(2*delay, time.Second)
	}
}

// isUnreachable reports whether an error arose on the way to the engine, and so is not the engine's own answer.
func isUnreachable(err error) bool {
	_, isRequestError := errors.AsType[*url.Error](err)
	_, isNetworkError := errors.AsType[net.Error](err)
	return isRequestError || isNetworkError || client.IsErrConnectionFailed(err) || errors.Is(err, context.Canceled)
}

// isGone reports whether the engine has said that something does not exist. A missing socket also counts as "not found".
func isGone(err error) bool { return errdefs.IsNotFound(err) && !isUnreachable(err) }

// engineMessage returns an error's text without the engine's preamble.
func engineMessage(err error) string {
	text := strings.TrimPrefix(err.Error(), "Error response from daemon: ")
	if _, cause, ok := strings.Cut(text, "unable to start container process: "); ok {
		return strings.TrimSuffix(cause, ": unknown")
	}
	return text
}

// createOrReplace creates a container, and returns its id. It replaces one of the same
// name, which can only be one that was never put on record.
func (d *Driver) createOrReplace(ctx context.Context, options client.ContainerCreateOptions) (string, error) {
	delay := time.Millisecond
	for {
		created, err := d.createContainer(ctx, options)
		nameTaken := errdefs.IsConflict(err) && strings.Contains(err.Error(), options.Name)
		if !nameTaken {
			for _, warning := range created.Warnings {
				d.config.Log.Warn("the Docker engine has a warning", "container", options.Name, "warning", warning)
			}
			return created.ID, err
		}

		// An earlier agent's call may still be making that one, and then it cannot be removed yet.
		if !loop.Sleep(ctx, delay) {
			return "", err
		}
		delay = min(2*delay, time.Second)
		_ = removeContainer(ctx, d.engine(), options.Name)
	}
}

// waitContainer waits for a container to end. It returns nil if the engine has not seen the wait through.
func (d *Driver) waitContainer(ctx context.Context, id string) *container.WaitResponse {
	wait := d.engine().ContainerWait(ctx, id, client.ContainerWaitOptions{Condition: container.WaitConditionNotRunning})
	select {
	case result := <-wait.Result:
		if result.Error == nil {
			return &result
		}
	case <-wait.Error:
	}
	return nil
}

// removeContainer removes a container, if it exists, together with those of its volumes that have no name.
func removeContainer(ctx context.Context, engine *client.Client, id string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := engine.ContainerRemove(ctx, id, client.ContainerRemoveOptions{Force: true, RemoveVolumes: true})
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}
