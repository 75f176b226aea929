package web

import (
	"bytes"
	"context"
	"html/template"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// callLimit ends calls that a leader has taken and does not answer.
const callLimit = 20 * time.Second

// visit is one request of someone who is signed in.
type visit struct {
	*console
	ctx     context.Context // carries the token
	request *http.Request
	who     viewer
}

// viewer is who looks at a page. With no leader to ask, it is nobody.
type viewer struct{ *pb.CallerInfo }

// SeesNodes reports whether the token reaches beyond one namespace.
func (v viewer) SeesNodes() bool { return v.GetNamespace() == "" }

// page is what a builder has found out, and the template that shows it.
type page struct {
	Title string
	// Section is the path of the page's entry in the menu.
	Section  string
	template string
	data     any
}

type builder func(*visit) (page, error)

// frame is what the layout is made from.
type frame struct {
	page
	Who    viewer
	Search string
	Main   template.HTML
}

func (v *visit) identify() (err error) {
	v.who.CallerInfo, err = v.views.GetCaller(v.ctx, &pb.GetCallerRequest{})
	return err
}

// path returns a segment of the path. See link.
func (v *visit) path(name string) string { return valid(strings.TrimSpace(v.request.PathValue(name))) }

func (v *visit) param(name string) string { return valid(v.request.FormValue(name)) }

// valid makes text fit for a protobuf string.
func valid(s string) string { return strings.ToValidUTF8(s, "?") }

// render returns the page. If it also returns an error, the page is about that.
func (v visit) render(build builder) (frame, error) {
	var cancel func()
	v.ctx, cancel = context.WithTimeout(v.ctx, callLimit)
	defer cancel()
	var f frame
	err := v.identify()
	if err == nil {
		f.page, err = build(&v)
	}
	if err != nil {
		f.page = errorPage(err)
	}
	if f.Who = v.who; v.request.URL.Path == "/search" {
		f.Search = v.param("q")
	}
	main, bug := v.execute(f.template, f.data)
	if bug != nil {
		f.page = errorPage(bug)
		main, _ = v.execute(f.template, f.data)
		err = bug
	}
	f.Main = template.HTML(main) // a template has made it
	return f, err
}

func (c *console) pageHandler(build builder) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s, err := c.sessions.read(r)
		ctx, cancel := context.WithDeadline(s.lend(r.Context()), s.expires)
		defer cancel()
		v := &visit{console: c, ctx: ctx, request: r}
		if r.Header.Get("Accept") == eventStream {
			v.follow(w, build)
			return
		}
		var f frame
		if err == nil {
			f, err = v.render(build)
		}
		if status.Code(err) == codes.Unauthenticated {
			http.Redirect(w, r, signInLink(r.URL), http.StatusSeeOther)
			return
		}
		c.write(w, httpStatus(err), "layout", f)
	}
}

func signInLink(wanted *url.URL) string {
	if wanted.RequestURI() == "/" {
		return "/signin"
	}
	return "/signin?" + url.Values{"next": {wanted.RequestURI()}}.Encode()
}

func (c *console) execute(name string, data any) ([]byte, error) {
	var out bytes.Buffer
	if err := c.templates.ExecuteTemplate(&out, name, data); err != nil {
		c.log.Error("a page of the console met a bug", "error", err)
		return nil, status.Error(codes.Internal, "this page met a bug in muster; the node's log has the details to report")
	}
	return out.Bytes(), nil
}

func (c *console) write(w http.ResponseWriter, code int, name string, data any) {
	out, err := c.execute(name, data)
	if err != nil {
		refuse(w, err)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(code)
	_, _ = w.Write(out) // a client that has gone needs no answer
}

func httpStatus(err error) int { return runtime.HTTPStatusFromCode(status.Code(err)) }

// unreachable reports whether an error says nothing of what was asked for.
func unreachable(err error) bool {
	return status.Code(err) == codes.Unavailable || status.Code(err) == codes.DeadlineExceeded
}

func errorPage(err error) page {
	var data struct{ Title, Message, Advice string }
	switch data.Message = status.Convert(err).Message(); {
	case unreachable(err):
		data.Title = "The cluster has no leader"
		data.Advice = "Tasks keep running, but nothing can be read or changed until more than half of the voters can reach each other. This page comes back by itself."
	case status.Code(err) == codes.NotFound:
		data.Title = "Not found"
	case status.Code(err) == codes.PermissionDenied:
		data.Title = "Not for this token"
	default:
		data.Title = "This cannot be shown"
	}
	return page{Title: data.Title, template: "error", data: data}
}

func missingPage(*visit) (page, error) {
	return page{}, status.Error(codes.NotFound, "the console has no page at this address")
}
