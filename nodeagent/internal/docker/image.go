package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/dustin/go-humanize"
	"github.com/moby/moby/api/pkg/authconfig"
	"github.com/moby/moby/api/types/jsonstream"
	"github.com/moby/moby/api/types/registry"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/driver"
)

// progressInterval paces the news of a pull, each of which is a write to the cluster's store.
const progressInterval = 3 * time.Second

func (d *Driver) getImage(ctx context.Context, t *driver.Task, waiting func(string)) error {
	config := t.Spec.GetDocker()
	name, err := reference.ParseNormalizedNamed(config.Image)
	if err != nil {
		return fmt.Errorf("%q is not an image's name: %w", config.Image, err)
	}
	timeout := config.ImagePullTimeout.AsDuration()
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("it took longer than the image_pull_timeout of %s", textfmt.Duration(timeout)))
	defer cancel()
	has := func() bool {
		_, err := d.engine.ImageInspect(ctx, config.Image)
		return err == nil
	}
	if config.Load != "" {
		waiting("loading the image " + config.Image)
		if err := d.load(ctx, t.Dirs, config.Load); err != nil {
			return fmt.Errorf("cannot load the image from %s: %s", config.Load, said(err))
		} else if !has() {
			return fmt.Errorf("%s does not hold the image %s", config.Load, config.Image)
		}
		return nil
	}

	tagged, _ := reference.TagNameOnly(name).(reference.Tagged)
	_, pinned := name.(reference.Digested)
	present := has()
	if present && !config.ForcePull && (pinned || tagged.Tag() != "latest") {
		return nil
	}
	waiting("pulling the image " + config.Image)
	auth, err := credentials(ctx, config.Auth, reference.Domain(name))
	if err == nil {
		err = d.pull(ctx, config.Image, auth, waiting)
	}
	if err != nil && config.AuthSoftFail {
		err = d.pull(ctx, config.Image, registry.AuthConfig{}, waiting)
	}
	switch {
	case err == nil:
		return nil
	case present && !config.ForcePull:
		d.Log.Warn("cannot look for a newer image, so the node's own is used", "image", config.Image, "error", err)
		return nil
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	}
	return fmt.Errorf("cannot pull the image %s: %s%s", config.Image, said(err), advice(err))
}

// advice goes by the text too, since an error in the middle of a pull has no type.
func advice(err error) string {
	switch text := err.Error(); {
	case errdefs.IsUnauthorized(err) || strings.Contains(text, "unauthorized") || strings.Contains(text, "no basic auth"):
		return "; the registry wants other credentials, in the task's auth block or from a `docker login` on the node"
	case errdefs.IsNotFound(err) && !unanswered(err) || strings.Contains(text, "manifest unknown"):
		return "; it was not found, so check its name and tag"
	}
	return ""
}

// pull asks the registry once for all the tasks that want an image at the same time.
func (d *Driver) pull(ctx context.Context, image string, auth registry.AuthConfig, waiting func(string)) error {
	encoded, err := authconfig.Encode(auth)
	if err != nil {
		return err
	}
	return d.turns.share(ctx, image+" "+encoded, func() error {
		body, err := d.engine.ImagePull(ctx, image, client.ImagePullOptions{RegistryAuth: encoded})
		if err != nil {
			return err
		}
		defer body.Close()
		layers := map[string]jsonstream.Progress{}
		var told time.Time
		return readMessages(body, func(m jsonstream.Message) {
			switch layer := layers[m.ID]; {
			case m.Status == "Downloading" && m.Progress != nil:
				layers[m.ID] = *m.Progress
			case m.Status == "Download complete":
				layers[m.ID] = jsonstream.Progress{Current: layer.Total, Total: layer.Total}
			}
			var done, total int64
			for _, layer := range layers {
				done, total = done+layer.Current, total+max(layer.Total, layer.Current)
			}
			if total > 0 && time.Since(told) > progressInterval {
				told = time.Now()
				waiting(fmt.Sprintf("pulling the image %s: %s of %s", image, humanize.IBytes(uint64(done)), humanize.IBytes(uint64(total))))
			}
		})
	})
}

func (d *Driver) load(ctx context.Context, dirs driver.Dirs, path string) error {
	dir, rest := dirs.Split(path)
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	archive, err := root.OpenFile(rest, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer archive.Close()
	if info, err := archive.Stat(); err != nil || !info.Mode().IsRegular() {
		return errors.New("it is not a file")
	}
	body, err := d.engine.ImageLoad(ctx, archive, client.ImageLoadWithQuiet(true))
	if err != nil {
		return err
	}
	defer body.Close()
	return readMessages(body, func(jsonstream.Message) {})
}

// readMessages reads the engine's account of a long call, which is also where it tells of a failure.
func readMessages(body io.Reader, take func(jsonstream.Message)) error {
	for decoder := json.NewDecoder(body); ; {
		var m jsonstream.Message
		switch err := decoder.Decode(&m); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case m.Error != nil:
			return errors.New(m.Error.Message)
		}
		take(m)
	}
}
