package web

import (
	"context"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/pb"
)

// randomCluster answers every call with a message of random content, for an admin.
type randomCluster struct {
	grpc.ClientStream // A page only sends a request, and receives the first answer.
	rand              *rand.Rand
}

func (c randomCluster) Invoke(_ context.Context, _ string, _, reply any, _ ...grpc.CallOption) error {
	return c.RecvMsg(reply)
}

func (c randomCluster) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return c, nil
}

func (randomCluster) SendMsg(any) error { return nil }

func (randomCluster) CloseSend() error { return nil }

func (c randomCluster) RecvMsg(reply any) error {
	c.fill(reply.(proto.Message).ProtoReflect())
	if caller, ok := reply.(*pb.CallerInfo); ok {
		caller.Role = pb.TokenRecord_admin
	}
	if plan, ok := reply.(*pb.PlanJobResponse); ok {
		plan.Job = &pb.JobRef{} // It is for the job that is asked about.
	}
	return nil
}

// fill sets each nested message, and gives other fields small values that are often zero.
func (c randomCluster) fill(m protoreflect.Message) {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		switch {
		case field.IsMap():
			if field.MapValue().Kind() == protoreflect.StringKind && c.rand.IntN(2) == 0 {
				m.Mutable(field).Map().Set(protoreflect.ValueOfString("key").MapKey(), protoreflect.ValueOfString("value"))
			}
		case field.IsList():
			list := m.Mutable(field).List()
			for range c.rand.IntN(3) {
				list.Append(c.value(field, list.NewElement()))
			}
		default:
			m.Set(field, c.value(field, m.NewField(field)))
		}
	}
}

// value returns a random value for field, starting from its empty one.
func (c randomCluster) value(field protoreflect.FieldDescriptor, empty protoreflect.Value) protoreflect.Value {
	switch field.Kind() {
	case protoreflect.MessageKind:
		c.fill(empty.Message())
	case protoreflect.EnumKind:
		values := field.Enum().Values()
		return protoreflect.ValueOfEnum(values.Get(c.rand.IntN(values.Len())).Number())
	case protoreflect.BoolKind:
		return protoreflect.ValueOfBool(c.rand.IntN(2) == 0)
	case protoreflect.Uint32Kind:
		return protoreflect.ValueOfUint32(c.rand.Uint32N(3))
	case protoreflect.DoubleKind:
		return protoreflect.ValueOfFloat64([]float64{0, 0.3, 5e6}[c.rand.IntN(3)])
	case protoreflect.StringKind:
		return protoreflect.ValueOfString([]string{"", "<unescaped>"}[c.rand.IntN(2)])
	}
	return empty
}

// A template's use of its data is checked only when that part is rendered. So
// this renders every page and dialog for many random states of the cluster.
func TestEveryPageAndDialogRenders(t *testing.T) {
	wildcard := regexp.MustCompile(`\{\w+\}`)
	var paths []string
	for pattern := range pageRoutes() {
		if pattern != "/" {
			path := wildcard.ReplaceAllString(strings.TrimSuffix(pattern, "{$}"), "name")
			paths = append(paths, path+"?q=text", path+"?from=1", path)
		}
	}
	for _, a := range allActions {
		paths = append(paths, "/do/"+a.name)
	}

	source := rand.NewPCG(0, 0)
	c := newTestConsole(t, randomCluster{rand: rand.New(source)}, filepath.Join(t.TempDir(), "sessions"))
	router := c.newRouter()
	s := session{token: "token", key: "key", expires: time.Now().Add(time.Hour)}
	c.sessions.add(s)
	cookie := sessionCookie(t, c.cookies, s)

	for _, path := range paths {
		for seed := range uint64(30) {
			source.Seed(seed, 0)
			r := httptest.NewRequest(http.MethodGet, path, nil)
			r.AddCookie(cookie)
			r.Header.Set(sessionKeyHeader, s.key)
			w := httptest.NewRecorder()
			router.ServeHTTP(w, r)

			if w.Code != http.StatusOK {
				t.Fatalf("%s with seed %d has the status %d", path, seed, w.Code)
			}
			if html := w.Body.String(); strings.Contains(html, "<unescaped>") {
				t.Fatalf("%s with seed %d has text from the cluster as HTML:\n%s", path, seed, html)
			}
		}
	}
}
